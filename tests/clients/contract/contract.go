// Package contract is the command line of ../README.md, shared by the Go client programs.
package contract

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
)

// Header is one header of a record.
type Header struct{ Name, Value string }

// Check ends the program on an error.
func Check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Must is value, unless there is an error.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Number is a numeric argument.
func Number[T int | int32 | int64](argument string) T {
	return T(Must(strconv.ParseInt(argument, 10, 64)))
}

// Headers is the HEADERS argument.
func Headers(argument string) (headers []Header) {
	for header := range strings.SplitSeq(argument, ",") {
		name, value, _ := strings.Cut(header, "=")
		headers = append(headers, Header{name, value})
	}
	return headers
}

// EachInput calls send with the key and value of each line of stdin.
func EachInput(send func(key, value []byte)) {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		key, value, _ := strings.Cut(lines.Text(), "\t")
		send(nullable(key), nullable(value))
	}
	Check(lines.Err())
}

// Print prints one record.
func Print(partition int32, offset, timestamp int64, key, value []byte, headers []Header) {
	pairs := make([]string, len(headers))
	for i, header := range headers {
		pairs[i] = header.Name + "=" + header.Value
	}
	fmt.Printf("%d\t%d\t%d\t%s\t%s\t%s\n", partition, offset, timestamp, text(key), text(value), strings.Join(pairs, ","))
}

func nullable(field string) []byte {
	if field == "NULL" {
		return nil
	}
	return []byte(field)
}

func text(field []byte) string {
	if field == nil {
		return "NULL"
	}
	return string(field)
}
