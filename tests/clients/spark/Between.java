import org.apache.spark.sql.SparkSession;

/**
 * Between BOOTSTRAP TOPIC START END: a Spark batch query that prints a topic's records from the
 * timestamp START up to END, as the programs of ../README.md do.
 */
public class Between {
    public static void main(String[] arguments) {
        var spark = SparkSession.builder()
                .master("local[1]")
                .config("spark.ui.enabled", false)
                .config("spark.driver.host", "127.0.0.1")
                .config("spark.driver.bindAddress", "127.0.0.1")
                .getOrCreate();
        var rows = spark.read()
                .format("kafka")
                .option("kafka.bootstrap.servers", arguments[0])
                .option("subscribe", arguments[1])
                .option("startingTimestamp", arguments[2])
                .option("endingTimestamp", arguments[3])
                .load()
                .selectExpr("partition", "offset", "unix_millis(timestamp)", "string(key)", "string(value)");
        for (var row : rows.collectAsList()) {
            System.out.println(row.mkString("\t") + "\t");
        }
        spark.stop();
    }
}
