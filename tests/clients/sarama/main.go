// sarama, behind the command line of ../README.md.
package main

import (
	"context"
	"log"
	"os"
	"sync"

	"esker/clients/contract"

	"github.com/IBM/sarama"
)

func main() {
	command, brokers, topic, args := os.Args[1], os.Args[2:3], os.Args[3], os.Args[4:]
	switch command {
	case "produce":
		produce(brokers, topic, contract.Number[int32](args[0]), args[1], args[2], args[3])
	case "consume":
		consume(brokers, topic, args[0], contract.Number[int](args[1]))
	case "seek":
		seek(brokers, topic, contract.Number[int32](args[0]), contract.Number[int64](args[1]), contract.Number[int](args[2]))
	default:
		log.Fatalf("unknown command %s", command)
	}
}

func produce(brokers []string, topic string, partition int32, codec, acks, headers string) {
	config := sarama.NewConfig()
	contract.Check(config.Producer.Compression.UnmarshalText([]byte(codec)))
	config.Producer.RequiredAcks = map[string]sarama.RequiredAcks{"0": sarama.NoResponse, "1": sarama.WaitForLocal, "all": sarama.WaitForAll}[acks]
	config.Producer.Idempotent = acks == "all"
	config.Net.MaxOpenRequests = 1 // sarama demands this of an idempotent producer.
	config.Producer.Partitioner = sarama.NewManualPartitioner
	config.Producer.Return.Successes = true
	producer := contract.Must(sarama.NewSyncProducer(brokers, config))

	var records []*sarama.ProducerMessage
	contract.EachInput(func(key, value []byte) {
		record := &sarama.ProducerMessage{Topic: topic, Partition: partition, Key: sarama.ByteEncoder(key), Value: sarama.ByteEncoder(value)}
		for _, header := range contract.Headers(headers) {
			record.Headers = append(record.Headers, sarama.RecordHeader{Key: []byte(header.Name), Value: []byte(header.Value)})
		}
		records = append(records, record)
	})
	contract.Check(producer.SendMessages(records))
	contract.Check(producer.Close())
}

func printRecord(record *sarama.ConsumerMessage) {
	var headers []contract.Header
	for _, header := range record.Headers {
		headers = append(headers, contract.Header{Name: string(header.Key), Value: string(header.Value)})
	}
	contract.Print(record.Partition, record.Offset, record.Timestamp.UnixMilli(), record.Key, record.Value, headers)
}

// printer prints a group's records, and ends the session when none are left to print.
type printer struct {
	lock   sync.Mutex
	left   int
	finish context.CancelFunc
}

func (*printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (p *printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		p.lock.Lock()
		printRecord(record)
		session.MarkMessage(record, "")
		if p.left--; p.left == 0 {
			p.finish()
		}
		p.lock.Unlock()
	}
	return nil
}

func consume(brokers []string, topic, groupID string, count int) {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	group := contract.Must(sarama.NewConsumerGroup(brokers, groupID, config))
	running, finish := context.WithCancel(context.Background())
	handler := &printer{left: count, finish: finish}
	for running.Err() == nil {
		contract.Check(group.Consume(running, []string{topic}, handler))
	}
	contract.Check(group.Close())
}

func seek(brokers []string, topic string, partition int32, timestamp int64, count int) {
	client := contract.Must(sarama.NewClient(brokers, sarama.NewConfig()))
	offset := contract.Must(client.GetOffset(topic, partition, timestamp))
	consumer := contract.Must(sarama.NewConsumerFromClient(client))
	records := contract.Must(consumer.ConsumePartition(topic, partition, offset)).Messages()
	for range count {
		printRecord(<-records)
	}
}
