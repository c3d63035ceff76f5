package rpc

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/settings"
)

// Config is what the Configs of idemgrpc and idemconnect convert to. They document it.
type Config struct {
	Methods                            []string
	KeyField                           string
	Required                           bool
	Scope                              func(context.Context) string
	BindCredentials                    bool
	Credentials, Vary                  []string
	Intent                             *idempotency.Intent
	Labels                             []string
	Reconcile                          func(ctx context.Context, request proto.Message) (proto.Message, error)
	ReadBeforeWrite, Transactional     bool
	Resume, TTL, Wait, Timeout, Settle time.Duration
	MaxResponseBytes                   int64
}

// New returns a Front, or every mistake in cfg. name is the package that errors speak for.
func New(name string, guard *idempotency.Guard, cfg Config) (*Front, error) {
	if guard == nil {
		return nil, errors.New(name + ": the guard is nil")
	}
	if err := cfg.validate(name, guard); err != nil {
		return nil, err
	}
	f := &Front{guard: guard, cfg: cfg}
	f.cfg.Required = cfg.Required || cfg.Transactional || cfg.Resume > 0
	f.cfg.Methods, f.cfg.Labels = slices.Clone(cfg.Methods), slices.Clone(cfg.Labels)
	f.cfg.Credentials, f.cfg.Vary = fingerprint.HeaderNames(cfg.Credentials), fingerprint.HeaderNames(cfg.Vary)
	f.cfg.MaxResponseBytes = cmp.Or(cfg.MaxResponseBytes, settings.MaxResponseBytes)
	if in := cfg.Intent; in != nil {
		f.intent = &intent.Spec{
			Near: intent.NearnessOf(in.Exact),
			Name: in.Name, Fields: slices.Clone(in.Fields), Headers: slices.Clone(in.Headers), Ignore: slices.Clone(in.Ignore), Labels: f.cfg.Labels,
		}
	}
	return f, nil
}

func (c *Config) validate(name string, guard *idempotency.Guard) error {
	check := settings.Check{Package: name, Type: "Config"}
	check.Times(c.TTL, c.Wait, c.Timeout)
	check.Duration("Settle", c.Settle)
	check.Resume(c.Resume, cmp.Or(c.Timeout, guard.Config().Timeout), guard.Config().Lease, c.Transactional)
	check.Labels(c.Labels)
	check.Credentials(c.Credentials, c.Scope != nil, c.BindCredentials)
	check.Vary(c.Vary)
	check.ReadBeforeWrite(c.ReadBeforeWrite, c.Reconcile != nil)
	check.Size("MaxResponseBytes", c.MaxResponseBytes, settings.ResponseBytesLimit)
	check.That(!c.Transactional || guard.HasTransactions(), "Transactional needs a store with transactions, such as sqlstore's for PostgreSQL")
	if in := c.Intent; in != nil {
		check.Intent(intent.Spec{Name: in.Name, Fields: in.Fields, Headers: in.Headers, Ignore: in.Ignore}, c.Scope != nil, "return a constant")
	}
	c.checkSchema(&check)
	return check.Err()
}

// checkSchema finds names that match nothing, since a misspelt one would leave writes unguarded.
func (c *Config) checkSchema(check *settings.Check) {
	for _, name := range c.Methods {
		m := FindMethod(name)
		check.That(m != nil, "Methods has %q: want a method whose generated code is in this program, as /package.Service/Method", name)
		check.That(!isHealthOrReflection(name), "Methods has %q, but health checks and reflection are never guarded", name)
		check.That(m == nil || !m.IsStreamingClient() && !m.IsStreamingServer() && !hasNoSideEffects(m),
			"Methods has %q, which streams or is marked NO_SIDE_EFFECTS, and so cannot be guarded", name)
	}
	if c.KeyField != "" {
		check.That(c.Intent == nil, "KeyField cannot go with Intent: put the field in Intent.Ignore")
		check.That(c.someRequestHasKeyField(), "KeyField is %q, but no request has a string field of that name in its .proto file", c.KeyField)
	}
}

func (c *Config) someRequestHasKeyField() (found bool) {
	if len(c.Methods) > 0 {
		return slices.ContainsFunc(c.Methods, func(name string) bool {
			m := FindMethod(name)
			return m != nil && c.keyField(m.Input()) != nil
		})
	}
	protoregistry.GlobalTypes.RangeMessages(func(t protoreflect.MessageType) bool {
		found = c.keyField(t.Descriptor()) != nil
		return !found
	})
	return found
}

func (c *Config) keyField(request protoreflect.MessageDescriptor) protoreflect.FieldDescriptor {
	f := request.Fields().ByName(protoreflect.Name(c.KeyField))
	if f == nil || f.Kind() != protoreflect.StringKind || f.IsList() {
		return nil
	}
	return f
}

// FindMethod returns the method "/package.Service/Method", or nil if it is not registered.
func FindMethod(name string) protoreflect.MethodDescriptor {
	path, rooted := strings.CutPrefix(name, "/")
	service, method, _ := strings.Cut(path, "/")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service))
	if s, ok := found.(protoreflect.ServiceDescriptor); ok && rooted {
		return s.Methods().ByName(protoreflect.Name(method))
	}
	return nil
}

// isHealthOrReflection is true of gRPC's own reads, which are not marked NO_SIDE_EFFECTS.
func isHealthOrReflection(method string) bool {
	return strings.HasPrefix(method, "/grpc.health.") || strings.HasPrefix(method, "/grpc.reflection.")
}

func hasNoSideEffects(m protoreflect.MethodDescriptor) bool {
	options, _ := m.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS
}
