package labtest

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// FixedKey returns the same key in every process, as the workers of a fuzzer need.
func FixedKey(seed byte) trust.Key {
	// Fails only for other key types.
	der, _ := x509.MarshalPKCS8PrivateKey(ed25519.NewKeyFromSeed(bytes.Repeat([]byte{seed}, ed25519.SeedSize)))
	key, _ := trust.ParseKey(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	return key
}
