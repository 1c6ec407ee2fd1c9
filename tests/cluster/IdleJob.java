import java.time.Duration;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.connector.file.src.FileSource;
import org.apache.flink.connector.file.src.reader.TextLineInputFormat;
import org.apache.flink.core.fs.Path;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;

/** Submits a job that watches an empty folder. Arguments: HOST PORT FOLDER NAME. */
public class IdleJob {
  public static void main(String[] words) throws Exception {
    var flink =
        StreamExecutionEnvironment.createRemoteEnvironment(words[0], Integer.parseInt(words[1]));
    var files =
        FileSource.forRecordStreamFormat(new TextLineInputFormat(), new Path(words[2]))
            .monitorContinuously(Duration.ofMinutes(1))
            .build();
    flink.setParallelism(1);
    flink.fromSource(files, WatermarkStrategy.noWatermarks(), "idle").sinkTo(new DiscardingSink<>());
    flink.executeAsync(words[3]);
    System.exit(0);
  }
}
