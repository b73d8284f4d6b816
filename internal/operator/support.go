package operator

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/redact"
	"github.com/prole-image/prole-image/internal/lib/tarball"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// supportDir holds all of the archive.
	supportDir = "prole-support/"
	// supportLines and maxLog bound each log, and logTimeout the time for it.
	supportLines = 5000
	maxLog       = 16 << 20
	logTimeout   = time.Minute
)

var supportLogs = []struct {
	name  string
	query protocol.LogQuery
}{
	{"node", protocol.LogQuery{Boot: new(0)}},
	{"kernel", protocol.LogQuery{Boot: new(0), Kernel: true}},
	{"node-previous-boot", protocol.LogQuery{Boot: new(-1)}},
	{"kernel-previous-boot", protocol.LogQuery{Boot: new(-1), Kernel: true}},
}

// versions begins a support archive.
type versions struct {
	Time     time.Time `json:"time"`
	Operator string    `json:"proleImage"`
	Platform string    `json:"platform"`
	// K3s and Tailscale are those that the lock pins.
	K3s       string         `json:"k3s,omitempty"`
	Tailscale string         `json:"tailscale,omitempty"`
	Machines  []nodeVersions `json:"machines"`
}

type nodeVersions struct {
	Name string `json:"name"`
	Arch string `json:"arch,omitempty"`
	protocol.Versions
	Program string `json:"program,omitempty"`
}

// gathered is what one machine has given.
type gathered struct {
	logs    map[string][]byte
	missing []string
}

// Support writes an archive for a report to path, with no secret in it. It goes on past all that cannot be had, and
// returns a line on each, which the archive has too. version is this program's.
func (o *Operator) Support(ctx context.Context, path, version string) (missing []string, _ error) {
	f, err := atomicfile.Create(path, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Discard()
	cfg, err := config.Redact(o.Project.ConfigPath)
	if err != nil {
		return nil, err
	}
	secrets := redact.New(append(cfg.Secrets, o.keyLines()...)...)
	for _, unread := range cfg.Unread {
		missing = append(missing, "all logs, since a secret that cannot be read cannot be taken out of them: "+unread)
	}

	status, peers, err := o.survey(ctx)
	answers := o.check(ctx, peers)
	var health *HealthReport
	if err == nil {
		health = new(o.healthReport(status, answers))
	} else {
		missing = append(missing, "health: "+err.Error())
	}
	for _, m := range status.Silent {
		missing = append(missing, fmt.Sprintf("all of %s, which does not answer", m.Name))
	}
	machines := each(peers, func(p protocol.Peer) gathered { return o.gather(ctx, p, secrets, len(cfg.Unread) == 0) })
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}

	all := versions{
		Time: time.Now().UTC().Truncate(time.Second), Operator: version, Platform: runtime.GOOS + "/" + runtime.GOARCH,
		K3s: o.Lock.K3s.Version, Tailscale: o.Lock.Tailscale.Version,
	}
	for i, m := range status.Machines {
		all.Machines = append(all.Machines, nodeVersions{
			m.Name, m.Arch, protocol.Versions{K3s: m.K3sVersion, Revision: m.Revision}, answers[i].Program,
		})
		missing = append(missing, machines[i].missing...)
		// The archive is for others, and a serial number opens the maker's records of a machine.
		status.Machines[i].Serial, status.Machines[i].IDs = "", nil
	}
	archive := tarball.NewWriter(f, supportDir+"versions.json", json.RawMessage(redactedJSON(all, secrets)))
	add := func(name string, content []byte) { archive.Bytes(supportDir+name, content, 0o600) }
	add("config.yaml", cfg.YAML)
	add("status.json", redactedJSON(status, secrets))
	if health != nil {
		add("health.json", redactedJSON(health, secrets))
	}
	for i, dir := range logDirs(peers) {
		for _, log := range supportLogs {
			if content := machines[i].logs[log.name]; len(content) > 0 {
				add("logs/"+dir+"/"+log.name+".log", content)
			}
		}
	}
	for i := range missing {
		missing[i] = secrets.All(missing[i])
	}
	if len(missing) > 0 {
		add("missing.txt", []byte(strings.Join(missing, "\n")+"\n"))
	}
	if err := archive.Close(); err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	return missing, f.Commit()
}

// keyLines are those of the private keys on this computer.
func (o *Operator) keyLines() []string {
	lines := redact.InKeys(string(o.Credential.PEM()))
	for _, path := range []string{o.Project.KeyPath(), o.Project.NextKeyPath(), o.Project.DeployKeyPath()} {
		key, _ := os.ReadFile(path) // not every project has each
		lines = append(lines, redact.InKeys(string(key))...)
	}
	return lines
}

func (o *Operator) gather(ctx context.Context, p protocol.Peer, secrets redact.Secrets, withLogs bool) (g gathered) {
	g.logs = map[string][]byte{}
	if !withLogs {
		return g
	}
	for _, log := range supportLogs {
		content, err := o.readLog(ctx, p, log.query, secrets)
		g.logs[log.name] = content
		switch {
		case errors.Is(err, protocol.ErrUnknownCall):
			g.missing = []string{fmt.Sprintf("the logs of %s, whose release cannot take its secrets out of them; "+
				"run `prole-image apply` first", p.Hello.Name)}
			return g
		case err != nil:
			g.missing = append(g.missing, fmt.Sprintf("the log %s of %s: %v", log.name, p.Hello.Name, err))
		}
	}
	return g
}

// readLog also returns what has come before a failure.
func (o *Operator) readLog(ctx context.Context, p protocol.Peer, q protocol.LogQuery, secrets redact.Secrets,
) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, logTimeout)
	defer cancel()
	q.Lines = supportLines
	journal, err := protocol.ReadRedactedLogs.Open(ctx, o.Credential, p, q)
	if err != nil {
		return nil, err
	}
	defer journal.Close()
	raw, err := io.ReadAll(io.LimitReader(journal, maxLog))
	raw = raw[:bytes.LastIndexByte(raw, '\n')+1] // a line that is cut may end in half a secret
	var clean, printable bytes.Buffer
	err = errors.Join(err, redact.Lines(&clean, bytes.NewReader(raw), secrets.All),
		protocol.CopyLines(&printable, &clean))
	return printable.Bytes(), err
}

var notInName = regexp.MustCompile(`[^a-z0-9-]`)

// logDirs names a directory for each machine. What one says of its name is no path, and may be another's too.
func logDirs(peers []protocol.Peer) (dirs []string) {
	for i, p := range peers {
		dir := notInName.ReplaceAllString(fmt.Sprintf("%.63s", p.Hello.Name), "_")
		if dir == "" || slices.Contains(dirs, dir) {
			dir += fmt.Sprint("+", i)
		}
		dirs = append(dirs, dir)
	}
	return dirs
}

var jsonString = regexp.MustCompile(`"(?:[^"\\]|\\.)*":?`)

// redactedJSON leaves the keys as they are, so that the result is still the JSON of its command.
func redactedJSON[T any](value T, secrets redact.Secrets) []byte {
	text, _ := json.MarshalIndent(value, "", "  ") // it came as JSON
	return append(jsonString.ReplaceAllFunc(text, func(literal []byte) []byte {
		var s string
		if json.Unmarshal(literal, &s) != nil {
			return literal
		}
		clean, _ := json.Marshal(secrets.All(s)) // a string
		return clean
	}), '\n')
}
