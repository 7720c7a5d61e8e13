import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Plays a managed service. A word in a topic's name says which. */
public class Policy implements CreateTopicPolicy, AlterConfigPolicy {
    private static final long HOUR = 3_600_000, DAY = 24 * HOUR, ANY = Long.MAX_VALUE;

    public void validate(CreateTopicPolicy.RequestMetadata request) {
        if (request.topic().contains("forbidden")) {
            throw new PolicyViolationException("Ask the platform team for topics");
        }
        check(request.topic(), request.configs());
    }

    public void validate(AlterConfigPolicy.RequestMetadata request) {
        check(request.resource().name(), request.configs());
    }

    private static void check(String topic, Map<String, String> configs) {
        if (topic.contains("tiered")) {
            within(configs, "segment.ms", 4 * HOUR, ANY);
            within(configs, "retention.ms", 3 * DAY, ANY);
        } else if (topic.contains("serverless")) {
            within(configs, "segment.ms", 1, 0);
            within(configs, "min.insync.replicas", 1, 0);
            within(configs, "max.message.bytes", 0, 8 << 20);
        } else if (topic.contains("hubs")) {
            if (!configs.containsKey("retention.ms")) {
                throw new PolicyViolationException("retention.ms is required");
            }
            within(configs, "retention.ms", 0, topic.endsWith("deployment") ? 8_000 : 7 * DAY);
            within(configs, "max.message.bytes", 0, 1_000_000);
        }
    }

    private static void within(Map<String, String> configs, String key, long least, long most) {
        if (configs.get(key) != null) {
            long value = configs.get(key).equals("-1") ? ANY : Long.parseLong(configs.get(key));
            if (value < least || value > most) {
                throw new PolicyViolationException("The house rules forbid that " + key);
            }
        }
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
