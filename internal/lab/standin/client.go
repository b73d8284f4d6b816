//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
)

const (
	supervisorTimeout = 10 * time.Second
	apiTimeout        = time.Minute
)

// A client calls a supervisor, the Kubernetes API or etcd's JSON gateway.
type client struct {
	url    string
	header http.Header
	http   *http.Client
}

func newClient(url string, trust *tls.Config, timeout time.Duration) *client {
	return &client{
		url: url, header: http.Header{}, http: &http.Client{Transport: newTransport(trust), Timeout: timeout},
	}
}

func newTransport(trust *tls.Config) *http.Transport {
	// One classical key exchange, because the hybrid default is slow under emulation.
	trust.CurvePreferences = []tls.CurveID{tls.X25519}
	return &http.Transport{TLSClientConfig: trust, MaxIdleConnsPerHost: 32, DisableCompression: true}
}

func (c *client) close() { c.http.CloseIdleConnections() }

// A refusal is an answer other than success.
type refusal struct {
	url  string
	code int
	body []byte
}

func (r *refusal) Error() string {
	return fmt.Sprintf("%s: %d %s: %s",
		r.url, r.code, http.StatusText(r.code), bytes.TrimSpace(r.body[:min(len(r.body), 400)]))
}

func refusedWith(err error, code int) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && r.code == code
}

// open returns the body of a successful answer.
func (c *client) open(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header = c.header.Clone()
	req.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		req.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		return nil, &refusal{url: c.url + path, code: resp.StatusCode, body: text}
	}
	return resp.Body, nil
}

func (c *client) raw(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	answer, err := c.open(ctx, method, path, body)
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	return io.ReadAll(answer)
}

// call sends in and decodes the answer into out. Either may be nil.
func (c *client) call(ctx context.Context, method, path string, in, out any) (err error) {
	var body []byte
	if in != nil {
		body, err = json.Marshal(in)
		if err != nil {
			return err
		}
	}
	answer, err := c.raw(ctx, method, path, body)
	if err != nil || out == nil {
		return err
	}
	return json.Unmarshal(answer, out)
}

func (c *client) get(ctx context.Context, path string, out any) error {
	return c.call(ctx, http.MethodGet, path, nil, out)
}

func (c *client) post(ctx context.Context, path string, in, out any) error {
	return c.call(ctx, http.MethodPost, path, in, out)
}

func (c *client) patch(ctx context.Context, path string, in any) error {
	return c.call(ctx, http.MethodPatch, path, in, nil)
}

// remove deletes an object, which may be gone already.
func (c *client) remove(ctx context.Context, path string) error {
	if err := c.call(ctx, http.MethodDelete, path, nil, nil); !refusedWith(err, http.StatusNotFound) {
		return err
	}
	return nil
}
