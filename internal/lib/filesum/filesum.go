// Package filesum gives the SHA-256 of a file's content, in hex.
package filesum

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
)

// Read sums what r yields. The sum is empty after an error.
func Read(r io.Reader) (string, error) {
	sum := sha256.New()
	if _, err := io.Copy(sum, r); err != nil {
		return "", err
	}
	return hex.EncodeToString(sum.Sum(nil)), nil
}

// Of sums the file at path, as Read does.
func Of(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	return Read(f)
}
