package k3s

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

const rotationFile = tokenFile + ".rotation"

// Rotation is a change of the server token whose outcome is not known. k3s writes the new
// token to its files before it seals the datastore with it, so only a start can tell which is right.
type Rotation struct{ Old, New string }

// BeginRotation makes a new token, and records it beside the old one before k3s hears of it.
func (f TokenFiles) BeginRotation() (Rotation, error) {
	r := Rotation{f.Password(), randomHex()}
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
