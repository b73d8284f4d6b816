package download

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"os"
	"path"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// Sum is a checksum: "sha256:HEX" or "sha512:HEX", in lower case.
type Sum string

// ParseSum reads a Sum, or bare hexadecimal whose length tells the algorithm.
func ParseSum(given string) (Sum, error) {
	lower := strings.ToLower(given)
	digits := Sum(lower).Hex()
	raw, err := hex.DecodeString(digits)
	sum := Sum(fmt.Sprintf("sha%d:%s", 8*len(raw), digits))
	if err != nil || (len(raw) != sha256.Size && len(raw) != sha512.Size) || (lower != digits && lower != string(sum)) {
		return "", fmt.Errorf("%q is not a SHA-256 or SHA-512 checksum", given)
	}
	return sum, nil
}

// Hex returns the digits alone.
func (s Sum) Hex() string { return string(s[strings.IndexByte(string(s), ':')+1:]) }

// newHash returns the hash that s was made with: SHA-256 for an empty s.
func (s Sum) newHash() hash.Hash {
	if strings.HasPrefix(string(s), "sha512:") {
		return sha512.New()
	}
	return sha256.New()
}

func sumOf(h hash.Hash) Sum { return Sum(fmt.Sprintf("sha%d:%x", 8*h.Size(), h.Sum(nil))) }

func (s Sum) holds(name string) bool {
	f, err := os.Open(name)
	if err != nil {
		return false
	}
	defer f.Close()
	h := s.newHash()
	_, err = io.Copy(h, f)
	return err == nil && sumOf(h) == s
}

// Sums fetches a list as sha256sum or sha512sum writes it, and returns it by
// file name. A checksum alone on its line has the name "".
func (c *Client) Sums(ctx context.Context, address string) (map[string]Sum, error) {
	data, err := c.Get(ctx, address)
	if err != nil {
		return nil, err
	}
	sums := map[string]Sum{}
	for line := range strings.Lines(text.Decode(data)) {
		digits, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if sum, err := ParseSum(digits); err == nil {
			_, name = path.Split(strings.TrimLeft(name, " *"))
			sums[name] = sum
		}
	}
	switch {
	case len(sums) > 0:
		return sums, nil
	case IsHTML(data):
		err := fmt.Errorf("download %s: the server sent a web page, not a checksum list", Redact(address))
		return nil, hint.With(err, PortalHint)
	}
	return nil, fmt.Errorf("download %s: the file holds no checksum", Redact(address))
}

// IsHTML reports whether content that starts with head is a web page.
func IsHTML(head []byte) bool {
	head = bytes.TrimLeft(bytes.TrimPrefix(head, []byte("\ufeff")), " \t\r\n")
	head = bytes.ToLower(head[:min(len(head), 16)])
	for start := range strings.FieldsSeq("<!doctype <html <head <body <?xml <!-- <title <script <meta <h1") {
		if bytes.HasPrefix(head, []byte(start)) {
			return true
		}
	}
	return false
}
