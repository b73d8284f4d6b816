package rpc

import "testing"

// No message makes a field longer than itself, and what is added to a whole one is found again.
func FuzzMessage(f *testing.F) {
	f.Add([]byte(Message{}.WithInt(1, -1).With(2, string(Message{}.With(1, "key").With(2, "value")))), "text")
	f.Fuzz(func(t *testing.T, data []byte, text string) {
		for key, value := range Message(data).Map(2) {
			if len(key)+len(value) > len(data) {
				t.Errorf("%x holds %q and %q", data, key, value)
			}
		}
		m := append(Message{}.With(3, text).WithInt(4, int64(len(text))), data...)
		if m.Text(3) != text || m.Int(4) != int64(len(text)) {
			t.Errorf("%x gives %q and %d, want %q and its length", m, m.Text(3), m.Int(4), text)
		}
	})
}
