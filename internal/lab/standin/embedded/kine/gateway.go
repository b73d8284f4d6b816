//go:build linux

package main

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/k3s-io/kine/pkg/server"
)

// gatewayTo serves the two calls of etcd's JSON gateway by which the stand-in reaches its datastore.
func gatewayTo(kine *server.KVServerBridge) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/v3/kv/range", asJSON(kine.Range))
	mux.Handle("/v3/kv/put", asJSON(kine.Put))
	return mux
}

func asJSON[Request, Response any](call func(context.Context, *Request) (*Response, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		response, err := call(r.Context(), &request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_ = json.NewEncoder(w).Encode(response) // the caller has gone
	}
}
