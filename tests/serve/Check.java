import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Base64;

/** Asks about each recording, and prints the verdicts: java Check.java URL ACCOUNT FILE... */
public class Check {
    public static void main(String[] args) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        for (int n = 2; n < args.length; n++) {
            String audio = Base64.getEncoder().encodeToString(Files.readAllBytes(Path.of(args[n])));
            String query = "{\"speaker\": \"%s\", \"audio\": \"%s\"}".formatted(args[1], audio);
            HttpRequest request = HttpRequest.newBuilder(URI.create(args[0] + "/v1/check"))
                    .timeout(Duration.ofSeconds(60))
                    .header("Content-Type", "application/json")
                    .POST(HttpRequest.BodyPublishers.ofString(query))
                    .build();
            System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
