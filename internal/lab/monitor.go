//go:build linux

package lab

import (
	"encoding/json"
	"fmt"
	"net"
	"time"
)

// monitor speaks QMP, QEMU's control protocol, for one caller at a time.
type monitor struct {
	conn    net.Conn
	replies chan qmpMessage
	done    chan struct{}
	// shutdownReason may be read once done is closed.
	shutdownReason string
}

type qmpMessage struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Reason string }
}

// newMonitor takes over conn, and closes it when the other end does.
func newMonitor(conn net.Conn) *monitor {
	m := &monitor{conn: conn, replies: make(chan qmpMessage, 1), done: make(chan struct{})}
	go m.read()
	return m
}

func (m *monitor) read() {
	defer close(m.done)
	defer close(m.replies)
	defer m.conn.Close()
	for decoder := json.NewDecoder(m.conn); ; {
		var msg qmpMessage
		switch {
		case decoder.Decode(&msg) != nil:
			return
		case msg.Event == "SHUTDOWN":
			m.shutdownReason = msg.Data.Reason
		case msg.Return != nil || msg.Error != nil:
			m.replies <- msg
		}
	}
}

// execute runs a command whose arguments are nil or a struct with JSON tags.
func (m *monitor) execute(command string, arguments any) error {
	err := json.NewEncoder(m.conn).Encode(struct {
		Execute   string `json:"execute"`
		Arguments any    `json:"arguments,omitempty"`
	}{command, arguments})
	if err != nil {
		return fmt.Errorf("%s: %w", command, err)
	}
	select {
	case reply, ok := <-m.replies:
		if !ok {
			return fmt.Errorf("%s: QEMU hung up", command)
		}
		if reply.Error != nil {
			return fmt.Errorf("%s: %s", command, reply.Error.Desc)
		}
		return nil
	case <-time.After(time.Minute):
		// A late reply would be taken for the next command's.
		_ = m.conn.Close()
		return fmt.Errorf("%s: QEMU does not answer", command)
	}
}
