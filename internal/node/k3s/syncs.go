package k3s

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strconv"
)

// Syncs counts those of etcd's log since its start: all, and the slow ones.
type Syncs struct{ All, Over16ms, Over128ms int64 }

// Syncs reads the metrics that k3s always has etcd serve on the loopback address.
func (e Etcd) Syncs(ctx context.Context) (Syncs, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1:2381/metrics", nil)
	if err != nil {
		return Syncs{}, err
	}
	own := &http.Transport{DialContext: dialEtcd, DisableKeepAlives: true, DisableCompression: true}
	answer, err := cmp.Or[http.RoundTripper](e.in.HTTP, own).RoundTrip(req)
	if err != nil {
		return Syncs{}, fmt.Errorf("read etcd's metrics: %w", err)
	}
	defer answer.Body.Close()
	within := map[string]int64{}
	for lines := bufio.NewScanner(answer.Body); lines.Scan(); {
		rest, ok := bytes.CutPrefix(lines.Bytes(), []byte(`etcd_disk_wal_fsync_duration_seconds_bucket{le="`))
		if !ok {
			continue
		}
		// A large count is written as 1.2e+06.
		bound, count, _ := bytes.Cut(rest, []byte(`"} `))
		if n, err := strconv.ParseFloat(string(count), 64); err == nil {
			within[string(bound)] = int64(n)
		}
		if all, last := within["+Inf"]; last {
			return Syncs{all, all - within["0.016"], all - within["0.128"]}, nil
		}
	}
	return Syncs{}, fmt.Errorf("find the times of syncs in etcd's metrics, which have the status %d", answer.StatusCode)
}
