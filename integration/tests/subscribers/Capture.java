import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Properties;
import org.postgresql.PGConnection;
import org.postgresql.replication.LogSequenceNumber;
import org.postgresql.replication.PGReplicationStream;

/**
 * Sends through pgjdbc what Debezium's PostgreSQL connector sends: it checks the server, creates a
 * slot, copies from its snapshot, streams, acknowledges, reconnects, resumes and drops the slot.
 */
public final class Capture {
    private record Slot(boolean active, LogSequenceNumber confirmed, LogSequenceNumber restart) {}

    private final String url;
    private final Connection sql;
    private final PreparedStatement slotQuery;

    private Capture(String url) throws SQLException {
        this.url = url;
        sql = connect(false);
        slotQuery = sql.prepareStatement(
            "select * from pg_replication_slots where slot_name = ? and database = ? and plugin = ?");
    }

    public static void main(String[] args) throws Exception {
        new Capture(args[0]).run();
        System.out.println("resumed");
    }

    private void run() throws Exception {
        execute(sql, "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)");
        checkServer();
        // From the fifth use on, the driver names the statement and asks for binary results.
        for (int use = 0; use < 7; use++) {
            expect(null, slot());
        }

        LogSequenceNumber offset;
        try (Connection replication = connect(true)) {
            expect("0", value(replication, "SELECT COUNT(1) FROM pg_publication WHERE pubname = 'dbz'"));
            execute(replication, "CREATE PUBLICATION dbz FOR ALL TABLES");
            LogSequenceNumber start = createAndCopy(replication);
            expect(true, replication.isValid(60));

            PGReplicationStream stream = stream(replication, start);
            expect(List.of("insert 2"), transaction(stream));
            offset = stream.getLastReceiveLSN();
            value(sql, "SELECT pg_logical_emit_message(true, 'outbox', 'hello')");
            expect(List.of("message"), transaction(stream));
            stream.setFlushedLSN(offset);
            stream.setAppliedLSN(offset);
            stream.forceUpdateStatus();
            while (!slot().confirmed().equals(offset)) {
                Thread.sleep(20);
            }
            expect(true, slot().restart().compareTo(offset) <= 0);
            expect("55006", failure("select pg_drop_replication_slot('debezium')").getSQLState());
            checkSecondReaderIsRefused(offset);
        }

        execute(sql, "INSERT INTO orders VALUES (3)");
        awaitInactive();
        try (Connection replication = connect(true)) {
            value(replication, "SELECT pg_replication_slot_advance('debezium', '" + offset.asString() + "')");
            PGReplicationStream stream = stream(replication, offset);
            expect(List.of("message"), transaction(stream));
            expect(List.of("insert 3"), transaction(stream));
            stream.close();
        }
        awaitInactive();
        value(sql, "select pg_drop_replication_slot('debezium')");
        expect("42704", failure("select pg_drop_replication_slot('debezium')").getSQLState());
        execute(sql, "DROP PUBLICATION dbz; DROP TABLE orders");
    }

    private void checkServer() throws SQLException {
        expect("logical", value(sql, "SHOW wal_level"));
        expect("t", value(sql, "SELECT rolreplication FROM pg_roles WHERE rolname = current_user"));
        String position = value(sql, "select (case pg_is_in_recovery() when 't' "
            + "then pg_last_wal_receive_lsn() else pg_current_wal_lsn() end) AS pg_current_wal_lsn");
        expect(true, LogSequenceNumber.valueOf(position).asLong() > 0);
        expect(true, Long.parseLong(value(sql, "select pg_current_xact_id()")) > 0);
        try (ResultSet columns = sql.getMetaData().getColumns(null, "public", "orders", null)) {
            expect(true, columns.next());
            expect("id", columns.getString("COLUMN_NAME"));
        }
    }

    /** Returns the slot's consistent point. */
    private LogSequenceNumber createAndCopy(Connection replication) throws SQLException {
        try (Statement statement = replication.createStatement()) {
            statement.setQueryTimeout(90);
            statement.execute("CREATE_REPLICATION_SLOT \"debezium\" LOGICAL pgoutput ( FAILOVER )");
            ResultSet created = statement.getResultSet();
            created.next();
            execute(sql, "INSERT INTO orders VALUES (2)");

            sql.setAutoCommit(false);
            execute(sql, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; "
                + "SET TRANSACTION SNAPSHOT '" + created.getString("snapshot_name") + "';");
            LogSequenceNumber start = LogSequenceNumber.valueOf(created.getString("consistent_point"));
            expect(start, slot().confirmed());
            expect("{1}", value(sql, "SELECT array_agg(id) FROM orders"));
            sql.setAutoCommit(true);
            return start;
        }
    }

    private void checkSecondReaderIsRefused(LogSequenceNumber offset) throws SQLException {
        try (Connection second = connect(true)) {
            stream(second, offset);
            throw new AssertionError("two readers have the slot");
        } catch (SQLException refusal) {
            expect(true, refusal.getMessage().matches("(?s).*replication slot .* is active.*"));
        }
    }

    private Connection connect(boolean replication) throws SQLException {
        Properties properties = new Properties();
        properties.setProperty("user", "postgres");
        properties.setProperty("ApplicationName", "Debezium General");
        if (replication) {
            properties.setProperty("replication", "database");
            properties.setProperty("assumeMinServerVersion", "9.4");
            properties.setProperty("preferQueryMode", "simple");
        }
        return DriverManager.getConnection(url, properties);
    }

    private Slot slot() throws SQLException {
        slotQuery.setString(1, "debezium");
        slotQuery.setString(2, "postgres");
        slotQuery.setString(3, "pgoutput");
        try (ResultSet row = slotQuery.executeQuery()) {
            if (!row.next()) {
                return null;
            }
            expect(true, row.getLong("catalog_xmin") >= 0);
            return new Slot(
                row.getBoolean("active"),
                LogSequenceNumber.valueOf(row.getString("confirmed_flush_lsn")),
                LogSequenceNumber.valueOf(row.getString("restart_lsn")));
        }
    }

    private void awaitInactive() throws SQLException, InterruptedException {
        while (slot().active()) {
            Thread.sleep(20);
        }
    }

    private static PGReplicationStream stream(Connection connection, LogSequenceNumber start) throws SQLException {
        return connection.unwrap(PGConnection.class).getReplicationAPI().replicationStream().logical()
            .withSlotName("\"debezium\"")
            .withStartPosition(start)
            .withSlotOption("proto_version", 1)
            .withSlotOption("publication_names", "dbz")
            .withSlotOption("messages", true)
            .start();
    }

    /** The inserts and messages of the next transaction. */
    private static List<String> transaction(PGReplicationStream stream) throws SQLException {
        List<String> changes = new ArrayList<>();
        while (true) {
            ByteBuffer message = stream.read();
            byte tag = message.get();
            if (tag == 'C') {
                return changes;
            } else if (tag == 'M') {
                changes.add("message");
            } else if (tag == 'I') {
                // The relation, 'N', the count of columns, 't' and a length precede the only value.
                message.position(message.position() + 4 + 1 + 2 + 1 + 4);
                changes.add("insert " + StandardCharsets.UTF_8.decode(message));
            }
        }
    }

    private static void execute(Connection connection, String text) throws SQLException {
        try (Statement statement = connection.createStatement()) {
            statement.execute(text);
        }
    }

    private static String value(Connection connection, String text) throws SQLException {
        try (Statement statement = connection.createStatement(); ResultSet row = statement.executeQuery(text)) {
            row.next();
            return row.getString(1);
        }
    }

    private SQLException failure(String text) {
        try {
            execute(sql, text);
        } catch (SQLException error) {
            return error;
        }
        throw new AssertionError("no error from " + text);
    }

    private static void expect(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            throw new AssertionError("expected " + expected + " but got " + actual);
        }
    }
}
