//go:build linux

package api

import (
	"io"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/redact"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// withoutSecrets copies what write gives it to w, less this machine's tokens and keys. No operator has those.
func (s handlers) withoutSecrets(w io.Writer, write func(io.Writer) error) error {
	keys := s.host.Read(paths.Credential) + s.host.Read(paths.NodeDir+"/node.key") +
		s.host.Read(paths.NodeDir+"/member.json")
	secrets := redact.New(slices.Concat(s.files.Secrets(), redact.InKeys(keys))...)
	from, to := io.Pipe()
	defer from.Close()
	go func() { _ = to.CloseWithError(write(to)) }()
	return redact.Lines(w, from, secrets.Known)
}
