import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/** A connector that copies the lines of "file" to "topic". Only Connect's own offsets say how far it has come. */
public final class Lines extends SourceConnector {
    private Map<String, String> settings;

    @Override
    public void start(Map<String, String> given) {
        settings = given;
    }

    @Override
    public Class<Reader> taskClass() {
        return Reader.class;
    }

    @Override
    public List<Map<String, String>> taskConfigs(int tasksMax) {
        return List.of(settings);
    }

    @Override
    public ConfigDef config() {
        return new ConfigDef();
    }

    @Override
    public String version() {
        return "1";
    }

    @Override
    public void stop() {}

    public static final class Reader extends SourceTask {
        private static final Map<String, String> SOURCE = Map.of("source", "file");

        private Map<String, String> settings;
        private int copied;

        @Override
        public void start(Map<String, String> given) {
            settings = given;
            var stored = context.offsetStorageReader().offset(SOURCE);
            copied = stored == null ? 0 : ((Number) stored.get("lines")).intValue();
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            Thread.sleep(100);
            var records = new ArrayList<SourceRecord>();
            try {
                var lines = Files.readAllLines(Path.of(settings.get("file")));
                for (var line : lines.subList(copied, lines.size())) {
                    var offset = Map.of("lines", ++copied);
                    records.add(new SourceRecord(SOURCE, offset, settings.get("topic"), Schema.STRING_SCHEMA, line));
                }
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            return records;
        }

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void stop() {}
    }
}
