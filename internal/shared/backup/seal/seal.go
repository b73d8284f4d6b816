// Package seal encrypts and decrypts backups with age, so that `age -d` opens one too.
package seal

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"filippo.io/age"
)

// Lock is what a backup is encrypted to, with a key that opens it again for the check.
type Lock struct {
	to    []age.Recipient
	Check Key
}

// Key opens a backup.
type Key []age.Identity

// Passphrase returns a lock that the passphrase opens.
func Passphrase(passphrase string) (Lock, error) {
	to, err := age.NewScryptRecipient(passphrase)
	if err != nil {
		return Lock{}, err
	}
	key, err := age.NewScryptIdentity(passphrase)
	return Lock{[]age.Recipient{to}, Key{key}}, err
}

// Recipients returns a lock for age's public keys. Their holders may be elsewhere, so
// it is for one more, made up here and never stored, by which the backup is checked.
func Recipients(keys []string) (Lock, error) {
	to, err := age.ParseRecipients(strings.NewReader(strings.Join(keys, "\n")))
	if err != nil {
		// Its error may quote a private key.
		return Lock{}, errors.New("a recipient is not a public key of age, which begins with age1")
	}
	// age does not mix post-quantum recipients with others.
	if _, postQuantum := to[0].(*age.HybridRecipient); postQuantum {
		own, err := age.GenerateHybridIdentity()
		if err != nil {
			return Lock{}, err
		}
		return Lock{append(to, own.Recipient()), Key{own}}, nil
	}
	own, err := age.GenerateX25519Identity()
	if err != nil {
		return Lock{}, err
	}
	return Lock{append(to, own.Recipient()), Key{own}}, nil
}

func ReadKey(path string) (Key, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	key, err := age.ParseIdentities(f)
	if err != nil {
		return nil, fmt.Errorf("%s holds no private key of age", path)
	}
	return key, nil
}

func (l Lock) Seal(w io.Writer, write func(io.Writer) error) error {
	sealed, err := age.Encrypt(w, l.to...)
	if err != nil {
		return err
	}
	if err := write(sealed); err != nil {
		return err
	}
	return sealed.Close()
}

// ErrWrongKey means that the key is not the backup's, or that the start of the file has been altered.
var ErrWrongKey = errors.New("the passphrase or key does not open it")

// Open decrypts a file. The reader fails, at the latest at its end, on one that is cut or altered.
func (k Key) Open(path string) (io.ReadCloser, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	plain, err := age.Decrypt(f, k...)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		err = ErrWrongKey
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	return struct {
		io.Reader
		io.Closer
	}{plain, f}, nil
}
