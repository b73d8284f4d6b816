// Package filesum gives the SHA-256 of a file's content, in hex.
package filesum

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"strconv"
	"strings"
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

// Ends sums only a file's size, start and end. That tells programs and archives apart, which
// have their build ID, index or checksum there, but it proves nothing about the rest.
func Ends(r io.ReaderAt, size int64) (string, error) {
	part := min(size, 256<<10)
	return Read(io.MultiReader(strings.NewReader(strconv.FormatInt(size, 10)),
		io.NewSectionReader(r, 0, part), io.NewSectionReader(r, size-part, part)))
}

// OfEnds sums the file at path, as Ends does.
func OfEnds(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return "", err
	}
	return Ends(f, size)
}
