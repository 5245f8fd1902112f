import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Properties;

/**
 * Runs one connector in Debezium's embedded engine, and exits if the engine gives up.
 *
 * <p>The arguments are a file for the events, then the connector's properties as name=value. Each
 * event is one line of JSON: its topic, key and value.
 */
public final class RunDebezium {
    private RunDebezium() {}

    public static void main(String[] arguments) throws IOException {
        Properties properties = new Properties();
        for (String argument : List.of(arguments).subList(1, arguments.length)) {
            String[] parts = argument.split("=", 2);
            properties.setProperty(parts[0], parts[1]);
        }
        try (PrintStream events =
                        new PrintStream(
                                new FileOutputStream(arguments[0]), true, StandardCharsets.UTF_8);
                DebeziumEngine<ChangeEvent<String, String>> engine =
                        DebeziumEngine.create(Json.class)
                                .using(properties)
                                .using(RunDebezium::exit)
                                .notifying(event -> events.println(line(event)))
                                .build()) {
            engine.run();
        }
    }

    private static String line(ChangeEvent<String, String> event) {
        return "[\"" + event.destination() + "\"," + event.key() + "," + event.value() + "]";
    }

    private static void exit(boolean success, String message, Throwable error) {
        System.err.println("the engine ended: " + message);
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
            System.err.println("  " + cause);
        }
        Runtime.getRuntime().halt(1);
    }
}
