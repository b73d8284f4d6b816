//go:build linux

// Command kine serves etcd's API from a SQLite file, with the packages and the settings that k3s has for a lone
// server. It leaves out kine's other drivers, which take minutes to compile.
//
//	kine FILE ADDRESS GATEWAY
package main

import (
	"context"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/k3s-io/kine/pkg/drivers"
	"github.com/k3s-io/kine/pkg/drivers/generic"
	"github.com/k3s-io/kine/pkg/drivers/sqlite"
	"github.com/k3s-io/kine/pkg/server"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: kine FILE ADDRESS GATEWAY")
	}
	log.Fatal(serve(context.Background(), os.Args[1], os.Args[2], os.Args[3]))
}

// serve never closes the database, so the newest writes stay in the write-ahead log, as after k3s has exited.
func serve(ctx context.Context, file, address, gateway string) error {
	_, backend, err := sqlite.New(ctx, new(sync.WaitGroup), &drivers.Config{
		ConnectionPoolConfig: generic.ConnectionPoolConfig{MaxIdle: 20},
		DataSourceName:       file + "?" + sqlite.DefaultParams,
		CompactInterval:      5 * time.Minute, CompactTimeout: 5 * time.Second, CompactMinRetain: 1000,
		CompactBatchSize: 1000,
		PollBatchSize:    500, PollInterval: time.Second,
	})
	if err != nil {
		return err
	}
	if err := backend.Start(ctx); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	rpc := grpc.NewServer(grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second}))
	kine := server.New(backend, "http", 5*time.Second, "3.5.13")
	kine.Register(rpc)
	go func() { log.Fatal(http.ListenAndServe(gateway, gatewayTo(kine))) }()
	return rpc.Serve(listener)
}
