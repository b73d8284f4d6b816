package addons

import (
	"context"
	"fmt"
	"net/url"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// maxIndexValues is more than a real index of the size maxFile has.
const maxIndexValues = 8_000_000

// release is an entry of a chart repository's index.
type release struct {
	Version, Digest string
	URLs            []string
}

// fromRepository returns the archive that the lock pins, and pins one if it has none.
func (r *renderer) fromRepository(ctx context.Context, c config.Chart) (archive []byte, version string, err error) {
	key := strings.TrimSpace(c.Repo + " " + c.Chart + " " + c.Version)
	pin := r.pinned(key)
	address := pin.URL
	if address == "" {
		found, err := r.lookUp(ctx, c)
		if err != nil {
			return nil, "", err
		}
		address = found.URLs[0]
		pin = lock.Addon{Version: found.Version, URL: download.Redact(address), Checksum: found.Digest}
	}
	// As with helm, the login is for the repository's own host alone.
	login := loginOf(c)
	if origin(address) != origin(c.Repo) {
		login = nil
	}
	archive, pin.Checksum, err = r.download(ctx, address, pin.Checksum, login)
	r.pins[key] = pin
	return archive, pin.Version, err
}

func origin(address string) string {
	u, err := url.Parse(address)
	if err != nil {
		return ""
	}
	return u.Scheme + "://" + u.Host
}

// lookUp returns the release that c asks for, or else the newest stable one. Its first URL is absolute.
func (r *renderer) lookUp(ctx context.Context, c config.Chart) (release, error) {
	data, _, err := r.download(ctx, c.Repo+"/index.yaml", "", loginOf(c))
	if err != nil {
		return release{}, hint.With(err, "check its repo, which is the URL that `helm repo add` takes, and the network")
	}
	const useRepoURL = "give the URL that `helm repo add` takes"
	reader := yamldoc.Reader{Limits: yamldoc.Limits{Depth: yamldoc.Standard.Depth, Values: maxIndexValues,
		Text: maxFile}}
	docs, fault := reader.Read(text.Plain(data))
	if fault != nil {
		return release{}, hint.With(fmt.Errorf("%s is not a chart repository; in its index.yaml, %w", c.Repo, fault),
			useRepoURL)
	}
	var index struct{ Entries map[string][]release }
	if len(docs) == 0 || docs[0].Decode(&index) != nil || len(index.Entries) == 0 {
		return release{}, hint.With(fmt.Errorf("%s is not a chart repository", c.Repo), useRepoURL)
	}
	var found release
	var newest *version.Version
	for _, entry := range index.Entries[c.Chart] {
		v, err := version.ParseSemantic(entry.Version)
		switch {
		case len(entry.URLs) == 0:
		case c.Version != "":
			if strings.TrimPrefix(entry.Version, "v") == strings.TrimPrefix(c.Version, "v") {
				found = entry
			}
		case err == nil && v.PreRelease() == "" && (newest == nil || newest.LessThan(v)):
			found, newest = entry, v
		}
	}
	if found.URLs == nil {
		return found, hint.Usage(hint.With(fmt.Errorf("%s has no %s", c.Repo, strings.TrimSpace(c.Chart+" "+c.Version)),
			"check its chart and version; `helm search repo --versions` lists them"))
	}
	base, _ := url.Parse(c.Repo + "/") // loading has checked it
	address, err := base.Parse(found.URLs[0])
	if err != nil || address.Scheme != "https" && address.Scheme != "http" {
		err := fmt.Errorf("%s keeps %s at %.200q, which is no download", c.Repo, c.Chart, found.URLs[0])
		return found, hint.Usage(hint.With(err,
			"if that is an oci URL, give it as chart, with version and without repo"))
	}
	found.URLs[0] = address.String()
	return found, nil
}
