//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"slices"
	"sync"
	"time"
)

// A balancer is an agent's TCP proxy to the servers. It keeps to one server
// until that fails.
type balancer struct {
	file     string
	fallback string // from the server setting
	ctx      context.Context

	mu      sync.Mutex
	saved   serverList
	current string
	tenure  context.Context // ends the connections to current
	end     context.CancelFunc
}

type serverList struct {
	ServerURL       string
	ServerAddresses []string
}

func startBalancer(g *group, address, serverURL, file string) (*balancer, error) {
	u, err := url.Parse(serverURL)
	if err != nil {
		return nil, err
	}
	if u.Scheme != "https" || u.Hostname() == "" {
		return nil, errors.New("only https:// URLs are supported, invalid scheme: " + serverURL)
	}
	b := &balancer{file: file, ctx: g.ctx, fallback: net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "443"))}
	// A list that was saved for another URL is thrown away.
	if text, err := os.ReadFile(file); err != nil || json.Unmarshal(text, &b.saved) != nil ||
		b.saved.ServerURL != serverURL {
		b.saved = serverList{ServerURL: serverURL}
		if err := b.update([]string{b.fallback}); err != nil {
			return nil, err
		}
	}
	b.current = b.fallback
	b.tenure, b.end = context.WithCancel(g.ctx)
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(g.ctx, func() { listener.Close() })
	g.parts.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				g.fail(err)
				return
			}
			go b.serve(conn)
		}
	})
	return b, nil
}

func (b *balancer) update(addresses []string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if slices.Equal(addresses, b.saved.ServerAddresses) {
		return nil
	}
	b.saved.ServerAddresses = addresses
	text, err := json.MarshalIndent(b.saved, "", "  ")
	if err != nil {
		return err
	}
	return writeFile(b.file, text, 0o644)
}

// state returns the server in use, and all that there are.
func (b *balancer) state() (current string, tenure context.Context, all []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	all = slices.Clone(b.saved.ServerAddresses)
	if !slices.Contains(all, b.fallback) {
		all = append(all, b.fallback)
	}
	return b.current, b.tenure, all
}

func (b *balancer) failOver() {
	current, _, all := b.state()
	b.leave(current, all)
}

// leave moves on from a failed server, unless another caller already has.
func (b *balancer) leave(failed string, all []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if next := all[(slices.Index(all, failed)+1)%len(all)]; b.current == failed && next != failed {
		b.end()
		b.current = next
		b.tenure, b.end = context.WithCancel(b.ctx)
	}
}

func (b *balancer) serve(local net.Conn) {
	defer local.Close()
	dialer := net.Dialer{Timeout: 4 * time.Second}
	for tries := 1; ; tries++ {
		address, tenure, all := b.state()
		remote, err := dialer.DialContext(tenure, "tcp", address)
		if err == nil {
			splice(tenure, local, remote)
			return
		}
		b.leave(address, all)
		if tries >= len(all) {
			return
		}
	}
}

// splice copies both ways until either side, or ctx, ends.
func splice(ctx context.Context, local, remote net.Conn) {
	defer context.AfterFunc(ctx, func() { remote.Close() })()
	defer remote.Close()
	go func() {
		_, _ = io.Copy(remote, local)
		remote.Close()
	}()
	_, _ = io.Copy(local, remote)
}
