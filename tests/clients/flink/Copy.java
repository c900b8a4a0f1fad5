import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;

/**
 * Copy BOOTSTRAP FROM TO: a Flink job that copies a topic's values exactly once, with the Kafka
 * connector's default settings.
 *
 * <p>The first time that it has passed the value "crash" to the sink, it stalls until stdin closes,
 * and then fails. Flink restores it from the last checkpoint.
 */
public class Copy {
    private static final AtomicBoolean CRASHED = new AtomicBoolean();

    public static void main(String[] arguments) throws Exception {
        var flink = StreamExecutionEnvironment.createLocalEnvironment(1, configuration());
        flink.fromSource(source(arguments[0], arguments[1]), WatermarkStrategy.noWatermarks(), "source")
                .flatMap(Copy::forward, Types.STRING)
                .sinkTo(sink(arguments[0], arguments[2]));
        flink.execute();
    }

    private static Configuration configuration() {
        var configuration = new Configuration();
        configuration.setString("execution.checkpointing.interval", "1s");
        configuration.setString("restart-strategy.type", "fixed-delay");
        configuration.setString("restart-strategy.fixed-delay.attempts", "100");
        configuration.setString("jobmanager.bind-host", "127.0.0.1");
        configuration.setString("taskmanager.bind-host", "127.0.0.1");
        configuration.setString("rest.bind-address", "127.0.0.1");
        configuration.setString("rest.bind-port", "0");
        return configuration;
    }

    private static KafkaSource<String> source(String bootstrap, String topic) {
        return KafkaSource.<String>builder()
                .setBootstrapServers(bootstrap)
                .setTopics(topic)
                .setGroupId("copy")
                .setValueOnlyDeserializer(new SimpleStringSchema())
                .build();
    }

    private static KafkaSink<String> sink(String bootstrap, String topic) {
        var serializer = KafkaRecordSerializationSchema.<String>builder()
                .setTopic(topic)
                .setKeySerializationSchema(new SimpleStringSchema())
                .setValueSerializationSchema(new SimpleStringSchema())
                .build();
        return KafkaSink.<String>builder()
                .setBootstrapServers(bootstrap)
                .setRecordSerializer(serializer)
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix("copy")
                .build();
    }

    private static void forward(String value, Collector<String> sink) throws Exception {
        sink.collect(value);
        if (value.equals("crash") && !CRASHED.getAndSet(true)) {
            System.in.readAllBytes();
            throw new IllegalStateException("the planned crash");
        }
    }
}
