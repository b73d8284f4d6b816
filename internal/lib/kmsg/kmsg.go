//go:build linux

// Package kmsg reads the kernel's log.
package kmsg

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Log is /dev/kmsg, from the oldest record that the kernel still has.
type Log struct {
	file    nonblocking
	records *bufio.Reader
}

// nonblocking is a descriptor that ends where a read would wait. An os.File would wait for the next record.
type nonblocking int

func (fd nonblocking) Read(p []byte) (int, error) {
	n, err := unix.Read(int(fd), p)
	if errors.Is(err, unix.EAGAIN) || n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
}

func Open(path string) (*Log, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	// Each read gives one record, and fails unless there is room for all of it.
	const longestRecord = 8 << 10
	return &Log{nonblocking(fd), bufio.NewReaderSize(nonblocking(fd), longestRecord)}, nil
}

func (l *Log) Close() { _ = unix.Close(int(l.file)) }

// Read passes each record that is new to note, with its time since the boot. The text is valid only during the call.
func (l *Log) Read(note func(at time.Duration, text []byte)) error {
	const mostAtOnce = 100_000
	for range mostAtOnce {
		switch line, err := l.records.ReadSlice('\n'); {
		case err == nil:
			// It is such as "2,845,5140900,-;text", whose third field is in microseconds.
			head, text, _ := bytes.Cut(line, []byte(";"))
			if fields := bytes.Split(head, []byte(",")); len(fields) >= 4 {
				micros, _ := strconv.ParseInt(string(fields[2]), 10, 64) // without a time it is as old as the boot
				note(time.Duration(micros)*time.Microsecond, text)
			}
		case errors.Is(err, io.EOF):
			return nil
		case !errors.Is(err, unix.EPIPE): // that says that old records have been overwritten
			return err
		}
	}
	return nil
}
