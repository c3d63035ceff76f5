package backend

import (
	"context"
	"crypto/fips140"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	_ "github.com/jackc/pgx/v5/stdlib" // the driver "pgx"
	_ "modernc.org/sqlite"             // the driver "sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

const maxConnections = 8

func isSQL(spec string) bool {
	scheme, _, _ := strings.Cut(spec, ":")
	return scheme == "sqlite" || scheme == "postgres" || scheme == "postgresql"
}

func (b *Backend) openSQL(ctx context.Context, spec string) (idempotency.Store, idempotency.Journal, error) {
	path, isSQLite := strings.CutPrefix(spec, "sqlite:")
	if isSQLite {
		return b.openSQLite(ctx, path)
	}
	u, query, err := parseURL(spec)
	if err != nil {
		return nil, nil, err
	}
	cfg, err := b.sqlConfig(query)
	if err != nil {
		return nil, nil, err
	}
	// pgx hides a password in its errors only where it is in the user's place.
	if password := take(query, "password"); password != "" {
		u.User = url.UserPassword(u.User.Username(), password)
	}
	if fips140.Enforced() && !query.Has("require_auth") {
		query.Set("require_auth", "!md5") // an error, where pgx would panic
	}
	u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	db, err := b.openDB("pgx", u.String())
	if err != nil {
		return nil, nil, err
	}
	store, err := sqlstore.NewPostgres(ctx, db, cfg)
	if err != nil {
		return nil, nil, outage{err}
	}
	return store, store.Journal(), nil
}

func (b *Backend) openSQLite(ctx context.Context, spec string) (idempotency.Store, idempotency.Journal, error) {
	path, rawQuery, _ := strings.Cut(strings.TrimPrefix(spec, "//"), "?")
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return nil, nil, err
	}
	cfg, err := b.sqlConfig(query)
	switch {
	case err != nil:
	case len(query) > 0:
		err = errors.New("the only parameters are table and migrate")
	case path == "" || path == ":memory:":
		err = errors.New("name a file, as in sqlite:idem.db")
	case b.opts.Access == Serve:
		err = createPrivate(path)
	default:
		err = mustExist(path, "--store")
	}
	if err != nil {
		return nil, nil, err
	}
	b.dirs = append(b.dirs, filepath.Dir(path))
	db, err := b.openDB("sqlite", "file:"+(&url.URL{Path: filepath.ToSlash(filepath.Clean(path))}).EscapedPath()+
		"?_pragma=busy_timeout(5000)&_pragma=synchronous(FULL)")
	if err != nil {
		return nil, nil, err
	}
	store, err := sqlstore.NewSQLite(ctx, db, cfg)
	if err != nil {
		return nil, nil, outage{err}
	}
	return store, store.Journal(), nil
}

func (b *Backend) sqlConfig(query url.Values) (sqlstore.Config, error) {
	cfg := sqlstore.Config{Table: take(query, "table"), Logger: b.opts.Logger, NoMigrate: b.opts.Access != Serve}
	if text := take(query, "migrate"); text != "" {
		migrate, err := strconv.ParseBool(text)
		if err != nil {
			return cfg, errors.New("the parameter migrate must be true or false")
		}
		cfg.NoMigrate = cfg.NoMigrate || !migrate
	}
	return cfg, nil
}

func (b *Backend) openDB(driver, dsn string) (*sql.DB, error) {
	db, err := sql.Open(driver, dsn)
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(maxConnections)
	db.SetMaxIdleConns(maxConnections)
	b.closers = append(b.closers, db.Close)
	return db, nil
}

// createPrivate makes the file before SQLite does, which would let every user
// read the saved responses.
func createPrivate(path string) error {
	f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return outage{err}
	}
	return f.Close()
}

func mustExist(path, flag string) error {
	_, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		if flag == "--store" && filepath.Base(path) != mcpStoreFile {
			return errors.New("there is no such file; give the --store that the server uses, " +
				"or --store mcp for the records of idem mcp, idem run and guarded functions")
		}
		return fmt.Errorf("there is no such file; give the %s that the server uses", flag)
	}
	return err
}

// journalIsInStore reports whether the journal is in the database of a SQL store.
func (o Options) journalIsInStore() bool {
	return isSQL(o.Store) && (o.Journal == "" || o.Journal == o.Store)
}
