package addons

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// chunkSize is well below a Secret's limit, since a chunk is in memory several times over.
	chunkSize = 256 << 10
	chunkKey  = "chunk"
	// chunkLabel holds the ID of the bundle that a chunk is of.
	chunkLabel = "prole-addons"
)

func digest(chunk []byte) string { return fmt.Sprintf("%.12x", sha256.Sum256(chunk)) }

func chunkRef(id, digest string) kube.Ref {
	return kube.System("secrets", fmt.Sprintf("%s-%.8s-%s", recordName, id, digest))
}

// readIndex returns nil for an image without add-ons.
func readIndex(path string) (*addonfile.Index, error) {
	f, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	r, err := addonfile.Open(f)
	if err != nil {
		return nil, err
	}
	return new(r.Index), nil
}

// store makes the bundle at path the cluster's, unless another server is quicker.
// The record comes last, so it names only chunks that are there.
func store(ctx context.Context, client *kube.Client, path string, index *addonfile.Index, to *kube.Record[record],
) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	r := record{ID: index.ID, VIP: index.VIP}
	for {
		chunk, err := io.ReadAll(io.LimitReader(f, chunkSize))
		if err != nil {
			return err
		}
		if len(chunk) == 0 {
			break
		}
		sum := digest(chunk)
		err = client.CreateSecret(ctx, &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: chunkRef(r.ID, sum).Name, Labels: map[string]string{chunkLabel: r.ID}},
			Immutable:  new(true), Data: map[string][]byte{chunkKey: chunk},
		})
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("store the add-ons: %w", err)
		}
		r.Chunks = append(r.Chunks, sum)
	}
	for _, a := range index.Addons {
		p := progress{Addon: protocol.Addon{Name: a.Name, State: protocol.AddonPending}, Digest: a.Digest}
		if before := to.Value.find(a.Name); before != nil && before.Digest == a.Digest {
			p = *before
		} else if before != nil {
			p.Update, p.Jobs = true, before.Jobs
		}
		r.Addons = append(r.Addons, p)
	}
	to.Value = r
	return to.Swap(ctx)
}

// sweep deletes the chunks of every bundle but the cluster's.
func (r *record) sweep(ctx context.Context, client *kube.Client) error {
	others := kube.System("secrets", "")
	others.Selector = chunkLabel + "," + chunkLabel + "!=" + r.ID
	return client.Delete(ctx, others)
}

// open reads the cluster's bundle, a chunk at a time.
func (r *record) open(ctx context.Context, client *kube.Client) (*addonfile.Reader, error) {
	return addonfile.Open(&chunks{left: r.Chunks, get: func(sum string) ([]byte, error) {
		ref := chunkRef(r.ID, sum)
		secret, err := kube.Get[corev1.Secret](ctx, client, ref)
		if err == nil && digest(secret.Data[chunkKey]) != sum {
			err = fmt.Errorf("the Secret %s has been replaced", ref.Name)
		}
		return secret.Data[chunkKey], err
	}})
}

type chunks struct {
	get    func(digest string) ([]byte, error)
	left   []string
	unread []byte
}

func (c *chunks) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		if len(c.left) == 0 {
			return 0, io.EOF
		}
		chunk, err := c.get(c.left[0])
		if err != nil {
			return 0, err
		}
		c.unread, c.left = chunk, c.left[1:]
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

const recordName = "prole-addons"

// record is the cluster's bundle, the lease and the progress. They share one ConfigMap, which changes
// only by compare-and-swap, so a server that has lost the lease finds that out at its next write.
type record struct {
	// ID is the bundle's, and Chunks are the digests of its pieces.
	ID     string     `json:"id"`
	Chunks []string   `json:"chunks"`
	VIP    netip.Addr `json:"vip,omitzero"`
	// Holder is the server that works. It raises Beat to show that it lives.
	Holder string     `json:"holder,omitempty"`
	Beat   int        `json:"beat,omitempty"`
	Addons []progress `json:"addons"`
}

// progress is one add-on's.
type progress struct {
	protocol.Addon
	// Finished counts its steps, and Created the objects of the step after those.
	Finished int `json:"finished"`
	Created  int `json:"created"`
	// Digest is that of its objects.
	// Update is set once `apply` has changed them, so that those which exist are patched.
	Digest string `json:"digest,omitempty"`
	Update bool   `json:"update,omitempty"`
	// Jobs are its charts' from before that change, by their names, until it is ready.
	Jobs map[string]earlierJob `json:"jobs,omitempty"`
}

func (r *record) find(name string) *progress {
	if i := slices.IndexFunc(r.Addons, func(p progress) bool { return p.Name == name }); i >= 0 {
		return &r.Addons[i]
	}
	return nil
}

func (r *record) done() bool {
	return !slices.ContainsFunc(r.Addons, func(p progress) bool { return p.State != protocol.AddonReady })
}

func (r *record) awaits(name string) bool {
	unready := func(p progress) bool { return p.Name == name && p.State != protocol.AddonReady }
	return slices.ContainsFunc(r.Addons, unready)
}
