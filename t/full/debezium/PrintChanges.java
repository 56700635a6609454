import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.util.Properties;

/** Runs Debezium's embedded engine with a file of properties, and prints each event as a line of JSON. */
public class PrintChanges {
	public static void main(String[] arguments) throws Exception {
		Properties properties = new Properties();
		try (FileReader file = new FileReader(arguments[0])) {
			properties.load(file);
		}

		DebeziumEngine.create(Json.class)
			.using(properties)
			.notifying(event -> System.out.println(event.value()))
			.using((succeeded, message, error) -> {
				System.err.println(message);
				System.exit(succeeded ? 0 : 1);
			})
			.build()
			.run();
	}
}
