// kafka-go, behind the `consume` command of ../README.md.
package main

import (
	"context"
	"log"
	"os"
	"time"

	"esker/clients/contract"

	"github.com/segmentio/kafka-go"
)

func main() {
	command, brokers, topic, args := os.Args[1], os.Args[2:3], os.Args[3], os.Args[4:]
	if command != "consume" {
		log.Fatalf("unknown command %s", command)
	}
	consume(brokers, topic, args[0], contract.Number[int](args[1]))
}

func consume(brokers []string, topic, groupID string, count int) {
	// Closing the reader waits for its last fetch, which by default takes 10 seconds.
	config := kafka.ReaderConfig{Brokers: brokers, Topic: topic, GroupID: groupID, MaxWait: time.Second}
	reader := kafka.NewReader(config)
	records := make([]kafka.Message, count)
	for i := range records {
		records[i] = contract.Must(reader.FetchMessage(context.Background()))
		printRecord(records[i])
	}
	contract.Check(reader.CommitMessages(context.Background(), records...))
	contract.Check(reader.Close())
}

func printRecord(record kafka.Message) {
	var headers []contract.Header
	for _, header := range record.Headers {
		headers = append(headers, contract.Header{Name: header.Key, Value: string(header.Value)})
	}
	contract.Print(int32(record.Partition), record.Offset, record.Time.UnixMilli(), record.Key, record.Value, headers)
}
