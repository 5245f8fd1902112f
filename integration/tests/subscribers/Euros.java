import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.Statement;
import org.postgresql.PGConnection;
import org.postgresql.replication.PGReplicationStream;

/** Streams and polls a euro sign, with a publication and a table that have one in their names. */
public final class Euros {
    private static final String NAME = "in_\u20ac";

    private Euros() {}

    public static void main(String[] args) throws Exception {
        String url = args[0] + "?user=postgres";
        String replicating = "&replication=database&assumeMinServerVersion=9.4&preferQueryMode=simple";
        try (Connection sql = DriverManager.getConnection(url);
                Statement statement = sql.createStatement();
                Connection replication = DriverManager.getConnection(url + replicating)) {
            statement.execute("CREATE TABLE " + NAME + " (v text); CREATE PUBLICATION " + NAME + " FOR ALL TABLES");
            statement.execute("SELECT pg_create_logical_replication_slot('streamed', 'pgoutput')");
            statement.execute("SELECT pg_create_logical_replication_slot('polled', 'test_decoding')");
            statement.execute("INSERT INTO " + NAME + " VALUES ('" + NAME + "')");

            PGReplicationStream stream = replication.unwrap(PGConnection.class).getReplicationAPI()
                .replicationStream().logical().withSlotName("streamed")
                .withSlotOption("proto_version", 1).withSlotOption("publication_names", NAME).start();
            ByteBuffer message = stream.read();
            while (message.get() != 'I') {
                message = stream.read();
            }
            boolean streamed = StandardCharsets.UTF_8.decode(message).toString().endsWith(NAME);

            boolean polled = false;
            PreparedStatement poll = sql.prepareStatement("SELECT data FROM pg_logical_slot_get_changes(?, NULL, NULL)");
            poll.setString(1, "polled");
            for (ResultSet rows = poll.executeQuery(); rows.next();) {
                polled |= rows.getString(1).equals("table public.\"" + NAME + "\": INSERT: v[text]:'" + NAME + "'");
            }
            statement.execute("DROP TABLE " + NAME + "; DROP PUBLICATION " + NAME);
            System.out.println("streamed " + streamed + ", polled " + polled);
        }
    }
}
