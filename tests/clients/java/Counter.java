import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.state.Stores;

/**
 * Counter BOOTSTRAP STATE_DIRECTORY: an exactly-once Kafka Streams application. It counts the values of "words" by
 * the minute, and writes each new count to "counts", under the key WORD@MINUTE.
 */
final class Counter {
    private Counter() {}

    public static void main(String[] args) {
        var settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("state.dir", args[1]);
        settings.put("application.id", "counter");
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        // The next run takes this one's place at once.
        settings.put("consumer.group.instance.id", "only");

        var minute = Duration.ofMinutes(1);
        var grace = Duration.ofDays(1);
        var store = Stores.inMemoryWindowStore("tally", minute.plus(grace), minute, false);
        var builder = new StreamsBuilder();
        builder.<String, String>stream("words")
                .groupBy((key, word) -> word)
                .windowedBy(TimeWindows.ofSizeAndGrace(minute, grace))
                .count(Materialized.as(store))
                .toStream()
                .map((window, count) -> KeyValue.pair(window.key() + "@" + window.window().start() / 60_000, "" + count))
                .to("counts");
        var streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        streams.start();
    }
}
