package drain

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/prole-image/prole-image/internal/node/kube"
)

func pod(name, owner string, spec corev1.PodSpec) corev1.Pod {
	p := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name)}, Spec: spec}
	if owner != "" {
		p.OwnerReferences = []metav1.OwnerReference{{Kind: owner, Controller: new(true)}}
	}
	return p
}

// evictions drains a node that an administrator has cordoned. Every evicted pod is at once replaced on the same node.
func evictions(t *testing.T, pods ...corev1.Pod) (evicted []string) {
	var mu sync.Mutex
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/v1/nodes/n", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"spec": {"unschedulable": true}}`)
	})
	mux.HandleFunc("GET /api/v1/pods", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(corev1.PodList{Items: pods})
	})
	const eviction = "POST /api/v1/namespaces/default/pods/{name}/eviction"
	mux.HandleFunc(eviction, func(_ http.ResponseWriter, r *http.Request) {
		i := slices.IndexFunc(pods, func(p corev1.Pod) bool { return p.Name == r.PathValue("name") })
		evicted, pods[i] = append(evicted, pods[i].Name), pod(pods[i].Name+"-again", "ReplicaSet", corev1.PodSpec{})
	})
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		w.Header().Set("Content-Type", "application/json")
		mux.ServeHTTP(w, r)
	}))
	defer api.Close()
	config := filepath.Join(t.TempDir(), "kubeconfig")
	text := `{current-context: c, contexts: [{name: c, context: {cluster: c}}], ` +
		`clusters: [{name: c, cluster: {server: "` + api.URL + `"}}]}`
	if err := os.WriteFile(config, []byte("---\n"+text), 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := kube.Open(config, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	if err := (Node{Client: client, Name: "n", Log: slog.New(slog.DiscardHandler)}).Drain(ctx); err != nil {
		t.Error(err)
	}
	mu.Lock()
	defer mu.Unlock()
	return evicted
}

func TestDrainEvicts(t *testing.T) {
	server := corev1.PodSpec{Containers: []corev1.Container{
		{SecurityContext: &corev1.SecurityContext{Privileged: new(true)}},
	}}
	user := corev1.PodSpec{Volumes: []corev1.Volume{
		{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{}}},
	}}
	for name, tc := range map[string]struct {
		pods []corev1.Pod
		want []string
	}{
		"no replacement that tolerates the cordon": {
			[]corev1.Pod{pod("operator", "ReplicaSet", corev1.PodSpec{})}, []string{"operator"},
		},
		"storage after its users": {
			[]corev1.Pod{pod("nfsd", "ReplicaSet", server), pod("db", "StatefulSet", user)}, []string{"db", "nfsd"},
		},
		"no storage whose user stays": {[]corev1.Pod{pod("nfsd", "ReplicaSet", server), pod("db", "", user)}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if got := evictions(t, tc.pods...); !slices.Equal(got, tc.want) {
				t.Errorf("it evicted %q, want %q", got, tc.want)
			}
		})
	}
}
