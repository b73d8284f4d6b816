//go:build linux

// Package formats holds what releases have stored and sent, for the tests that every
// later release must pass. Each directory of testdata is one recording, made by the
// command record from a cluster that no longer exists. A recording is never edited.
package formats

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/rogpeppe/go-internal/txtar"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// A recording's two files. The archive has a directory each for the project, a fresh boot disk, a server,
// an agent and the wire.
const (
	Archive = "files.txtar"
	Backup  = "backup.age"
)

// Unended follows the name of a file that has no final newline, since the archive gives every file one.
const Unended = " (unended)"

// Unpack writes one directory of a recording's archive into dir.
func Unpack(recording, part, dir string) error {
	archive, err := txtar.ParseFile(filepath.Join(recording, Archive))
	if err != nil {
		return err
	}
	for _, f := range archive.Files {
		if name, ok := strings.CutSuffix(f.Name, Unended); ok {
			f.Name, f.Data = name, f.Data[:len(f.Data)-1]
		}
		if name, ok := strings.CutPrefix(f.Name, part+"/"); ok {
			if _, err := atomicfile.Write(filepath.Join(dir, name), f.Data, 0o600); err != nil {
				return err
			}
		}
	}
	_, err = os.Stat(dir)
	return err
}

// Post makes a call with exactly these bytes, and returns those of the answer.
func Post(from *lab.Host, cred *trust.Credential, to netip.Addr, path string, body []byte) ([]byte, error) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true,
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := from.DialContext(ctx, network, address)
			return tls.Client(conn, cred.TLSConfig(nil)), err
		}}}
	request, err := http.NewRequestWithContext(context.Background(), http.MethodPost,
		"https://"+netip.AddrPortFrom(to, protocol.Port).String()+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	answer, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer answer.Body.Close()
	text, err := io.ReadAll(answer.Body)
	if answer.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s: %s", path, answer.Status, text)
	}
	return text, err
}

// Lost lists the fields of an old JSON document that a new one lacks, or has with another
// type. With exact, a field that has another value is lost too.
func Lost(old, now []byte, exact bool) ([]string, error) {
	var a, b any // any document at all
	if err := json.Unmarshal(old, &a); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(now, &b); err != nil {
		return nil, err
	}
	return slices.Sorted(slices.Values(lost("", a, b, exact))), nil
}

func lost(at string, old, now any, exact bool) (paths []string) {
	if reflect.TypeOf(old) != reflect.TypeOf(now) {
		return []string{at}
	}
	switch old := old.(type) {
	case map[string]any:
		for key := range old {
			paths = append(paths, lost(at+"."+key, old[key], now.(map[string]any)[key], exact)...)
		}
	case []any:
		items := now.([]any)
		if exact && len(items) != len(old) {
			return []string{at}
		}
		for i := range min(len(old), len(items)) {
			paths = append(paths, lost(fmt.Sprint(at, ".", i), old[i], items[i], exact)...)
		}
	default:
		if exact && old != now {
			return []string{at}
		}
	}
	return paths
}
