package k3s

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Tokens are what k3s is started with. An agent has only Token.
type Tokens struct{ Token, Agent string }

// NewTokens makes a first server's passwords. The agent token is separate, or every
// agent would hold the secret that downloads the CA keys.
func NewTokens() Tokens { return Tokens{randomHex(), randomHex()} }

func randomHex() string {
	b := make([]byte, 32)
	_, _ = rand.Read(b) // it never fails
	return hex.EncodeToString(b)
}

// Save writes the files that config.yaml names.
func (f TokenFiles) Save(t Tokens) error {
	if t.Token == "" {
		return errors.New("refusing an empty token, with which k3s would start a cluster of its own")
	}
	if t.Agent != "" {
		if _, err := atomicfile.Write(f.in.path(agentTokenFile), []byte(t.Agent+"\n"), 0o600); err != nil {
			return err
		}
	}
	_, err := atomicfile.Write(f.in.path(tokenFile), []byte(t.Token+"\n"), 0o600)
	return err
}

// Read returns them. A missing one is empty.
func (f TokenFiles) Read() Tokens {
	return Tokens{f.in.readLine(tokenFile), f.in.readLine(agentTokenFile)}
}

// Password is that of the token which k3s is started with.
func (f TokenFiles) Password() string { return Password(f.Read().Token) }

func (i Install) readLine(elem ...string) string {
	data, _ := os.ReadFile(i.path(elem...)) // the callers treat unreadable as missing
	return strings.TrimSpace(string(data))
}

// Secure returns a token's form that pins the cluster's CA. credentials is
// user:password, or a bootstrap token.
func Secure(caHash, credentials string) string { return "K10" + caHash + "::" + credentials }

// Password returns the secret part of a server or agent token in either form.
func Password(token string) string {
	if _, credentials, ok := strings.Cut(token, "::"); ok && strings.HasPrefix(token, "K10") {
		_, password, _ := strings.Cut(credentials, ":")
		return password
	}
	return token
}

// CheckDrift fails if a server's data is sealed with another token than the one it would be started with.
func (f TokenFiles) CheckDrift() error {
	inData := f.in.readLine(serverDir, "token")
	if inData != "" && f.in.HasDatastore() && Password(inData) != f.Password() {
		return reason.TokenDrift.Errorf("Compare %s/token with %s.", serverDir, tokenFile)
	}
	return nil
}

// CAHash is the hash of this server's CA, as in a secure token.
func (i Install) CAHash() (string, error) {
	bundle, err := os.ReadFile(i.path(serverDir, "tls/server-ca.crt"))
	if err != nil {
		return "", err
	}
	return hashCA(bundle), nil
}

// hashCA follows k3s: the file's own bytes, except for a bundle that verifies,
// where it is the DER of the root.
func hashCA(bundle []byte) string {
	var certs []*x509.Certificate
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if cert, err := x509.ParseCertificate(block.Bytes); err == nil {
			certs = append(certs, cert)
		}
	}
	if len(certs) > 1 {
		pools := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
		for _, cert := range certs[1:] {
			if len(cert.AuthorityKeyId) == 0 || string(cert.AuthorityKeyId) == string(cert.SubjectKeyId) {
				pools.Roots.AddCert(cert)
			} else {
				pools.Intermediates.AddCert(cert)
			}
		}
		if chains, err := certs[0].Verify(pools); err == nil {
			bundle = chains[0][len(chains[0])-1].Raw
		}
	}
	return fmt.Sprintf("%x", sha256.Sum256(bundle))
}

// DataTokens are the passwords that a server's data says it has.
func (i Install) DataTokens() Tokens {
	return Tokens{Password(i.readLine(serverDir, "token")), Password(i.readLine(serverDir, "agent-token"))}
}

const rotationFile = tokenFile + ".rotation"

// Rotation is a change of the server token whose outcome is not known. k3s writes the new
// token to its files before it seals the datastore with it, so only a start can tell which is right.
type Rotation struct{ Old, New string }

// BeginRotation records a new token beside the old one, before k3s hears of it.
func (f TokenFiles) BeginRotation(password string) (Rotation, error) {
	r := Rotation{f.Password(), password}
	_, err := atomicfile.Write(f.in.path(rotationFile), []byte(r.New+" "+r.Old+"\n"), 0o600)
	return r, err
}

// Rotation returns the one that has begun and not ended, if there is one.
func (f TokenFiles) Rotation() (r Rotation, open bool) {
	r.New, r.Old, open = strings.Cut(f.in.readLine(rotationFile), " ")
	return r, open
}

// EndRotation forgets the token that is not in use.
func (f TokenFiles) EndRotation() error {
	// On a read-only filesystem, even the removal of an absent file fails.
	if !f.in.exists(rotationFile) {
		return nil
	}
	return os.Remove(f.in.path(rotationFile))
}

// Reseal has this server's k3s seal the cluster's secrets with a password, as
// `k3s token rotate` does, which would show both tokens in its arguments. It can be repeated.
func (f TokenFiles) Reseal(ctx context.Context, password string) error {
	request := strings.NewReader(fmt.Sprintf(`{"newToken": %q}`, password))
	answer, err := f.in.askSupervisor(ctx, http.MethodPut, "/v1-k3s/token", request)
	if err != nil {
		return fmt.Errorf("rotate the token: %w", err)
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("rotate the token: k3s answered %s", answer.Status)
	}
	return nil
}

// Try is Replace for either token of a Rotation. k3s must be stopped.
func (f TokenFiles) Try(password string, now time.Time) error {
	// k3s does not start with this file newer than the datastore's copy, and puts that back if it is missing.
	return errors.Join(f.in.Aside(now).move(serverDir, "server", []string{"cred/passwd"}), f.Replace(password))
}

// Replace gives a server the password that its datastore is sealed with.
func (f TokenFiles) Replace(password string) error {
	token := password
	if hash, err := f.in.CAHash(); err == nil {
		token = Secure(hash, "server:"+password)
	}
	if err := atomicfile.MkdirAll(f.in.path(serverDir), 0o700); err != nil {
		return err
	}
	if _, err := atomicfile.Write(f.in.path(serverDir, "token"), []byte(token+"\n"), 0o600); err != nil {
		return err
	}
	return f.Save(Tokens{Token: token})
}
