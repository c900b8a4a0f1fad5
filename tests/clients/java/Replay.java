import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Replay BOOTSTRAP TOPIC...: reads partition 0 of each topic, and prints its records and seconds.
 *
 * <p>Every setting is the default. Kafka's own ConsumerPerformance would enlarge the socket buffer
 * and turn the CRC check off.
 */
public class Replay {
    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0]);
        var bytes = new ByteArrayDeserializer();
        for (var topic : List.of(arguments).subList(1, arguments.length)) {
            try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
                var partition = new TopicPartition(topic, 0);
                consumer.assign(List.of(partition));
                consumer.seek(partition, 0);
                long end = consumer.endOffsets(List.of(partition)).get(partition);
                long began = System.nanoTime();
                long next = 0;
                while (next < end) {
                    for (var record : consumer.poll(Duration.ofSeconds(1))) {
                        if (record.offset() != next) {
                            throw new IllegalStateException(
                                    topic + " gave offset " + record.offset() + " for " + next);
                        }
                        next++;
                    }
                }
                System.out.println(next + " " + (System.nanoTime() - began) / 1e9);
            }
        }
    }
}
