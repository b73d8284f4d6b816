package addons

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const scanTimeout = 20 * time.Second

// sshLogin returns the content of Flux's Secret.
func (r *renderer) sshLogin(ctx context.Context, f *config.Flux) (map[string][]byte, error) {
	hosts, err := r.knownHosts(ctx, f)
	if err != nil {
		return nil, err
	}
	key := []byte(f.DeployKey + "\n")
	if f.DeployKey == "" {
		key, err = r.Project.DeployKey(!r.DryRun, r.Log)
		if err != nil {
			return nil, fmt.Errorf("get Flux's deploy key: %w", err)
		}
	}
	public, err := publicHalf(key)
	if err != nil { // Check has passed a key from the config
		return nil, hint.With(fmt.Errorf("%s %w", r.Project.DeployKeyPath(), err),
			"restore it, or delete it for a new one")
	}
	if f.DeployKey == "" && !r.DryRun {
		fmt.Fprintf(r.Log, "For Flux, give this deploy key read access to %s:\n  %s", f.URL, public)
	}
	return map[string][]byte{"identity": key, "identity.pub": public, "known_hosts": []byte(hosts + "\n")}, nil
}

func publicHalf(key []byte) ([]byte, error) {
	signer, err := ssh.ParsePrivateKey(key)
	if _, locked := errors.AsType[*ssh.PassphraseMissingError](err); locked {
		return nil, errors.New("has a passphrase, which Flux is not given")
	} else if err != nil {
		return nil, errors.New("is not a private SSH key")
	}
	return ssh.MarshalAuthorizedKey(signer.PublicKey()), nil
}

// sshAddress is the repository's host and port.
func sshAddress(f *config.Flux) string {
	u, _ := url.Parse(f.URL) // loading has checked it
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "22"))
}

// knownHosts takes the config's keys, else the lock's, and asks the host only the first time.
func (r *renderer) knownHosts(ctx context.Context, f *config.Flux) (string, error) {
	if len(f.KnownHosts) > 0 {
		return strings.TrimSpace(strings.Join(f.KnownHosts, "\n")), nil
	}
	address := sshAddress(f)
	lines := r.Project.Lock.HostKeys[address]
	if lines == "" {
		keys, err := scan(ctx, address)
		if err != nil {
			return "", hint.With(fmt.Errorf("ask %s for its host key: %w", address, err),
				"check addons.flux.url and the network; "+
					"or put the host's keys, as `ssh-keyscan` prints them, under addons.flux.known-hosts")
		}
		fmt.Fprintf(r.Log, "Pinning the host keys of %s; compare them with those that it publishes:\n", address)
		for _, key := range keys {
			fmt.Fprintf(r.Log, "  %s %s\n", key.Type(), ssh.FingerprintSHA256(key))
			lines = strings.TrimSpace(lines + "\n" + knownhosts.Line([]string{address}, key))
		}
	}
	if err := checkKnownHosts(lines, address); err != nil {
		err = fmt.Errorf("read %s: host-keys %w", r.Project.Lock.Path(), err)
		return "", hint.Usage(hint.With(err, "delete that section, and build again"))
	}
	r.hostKeys[address] = lines
	return lines, nil
}

// scan gets a key of each type that the host has, since any may be the one that Flux is shown. It never logs in.
func scan(ctx context.Context, address string) (keys []ssh.PublicKey, err error) {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	errSeen := errors.New("the key has been seen")
	for _, algorithms := range [][]string{
		{ssh.KeyAlgoED25519},
		{ssh.KeyAlgoECDSA256, ssh.KeyAlgoECDSA384, ssh.KeyAlgoECDSA521},
		{ssh.KeyAlgoRSASHA512, ssh.KeyAlgoRSASHA256},
	} {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		_, _, _, err = ssh.NewClientConn(conn, address, &ssh.ClientConfig{HostKeyAlgorithms: algorithms,
			HostKeyCallback: func(_ string, _ net.Addr, key ssh.PublicKey) error {
				keys = append(keys, key)
				return errSeen
			}})
		if _, lacking := errors.AsType[*ssh.AlgorithmNegotiationError](err); !lacking && !errors.Is(err, errSeen) {
			return nil, cmp.Or(ctx.Err(), err)
		}
	}
	if len(keys) == 0 {
		return nil, errors.New("it offers no algorithm that is still safe")
	}
	return keys, nil
}

// checkKnownHosts fails unless all lines can be read, and one is for the address.
func checkKnownHosts(lines, address string) error {
	name, found := knownhosts.Normalize(address), false
	for line := range strings.Lines(lines) {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		_, hosts, _, _, _, err := ssh.ParseKnownHosts([]byte(line))
		if err != nil {
			return errors.New("has a line that is not HOST TYPE KEY")
		}
		found = found || slices.ContainsFunc(hosts, func(pattern string) bool { return hostMatches(pattern, name) })
	}
	if !found {
		return fmt.Errorf("has no line for %s", name)
	}
	return nil
}

// hostMatches knows plain names, wildcards and hashed names.
func hostMatches(pattern, name string) bool {
	if parts := strings.Split(pattern, "|"); len(parts) == 4 {
		salt, _ := base64.StdEncoding.DecodeString(parts[2]) // a damaged one matches nothing
		sum, _ := base64.StdEncoding.DecodeString(parts[3])
		mac := hmac.New(sha1.New, salt)
		mac.Write([]byte(name))
		return bytes.Equal(mac.Sum(nil), sum)
	}
	ok, _ := path.Match(strings.ReplaceAll(pattern, "[", `\[`), name)
	return ok
}
