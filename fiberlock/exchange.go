package fiberlock

import (
	"bytes"
	"io"
	"iter"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/gofiber/fiber/v3"
	"github.com/valyala/fasthttp"

	"github.com/routelock/routelock/internal/guard"
)

// exchange is a guard.Exchange, a guard.Parser and guard.Buffered.
type exchange struct {
	c     fiber.Ctx
	r     http.Request
	route *fiber.Route
	w     guard.Writer
	err   error // the handler's

	headers     []http.Header // see header
	headersUsed int
}

// Exchanges are used again, as fiber's own contexts are: the maps that translate its
// headers would otherwise be a quarter of what a request allocates.
var exchanges = sync.Pool{New: func() any { return new(exchange) }}

func (x *exchange) recycle() {
	for _, header := range x.headers {
		clear(header)
	}
	*x = exchange{headers: x.headers}
	exchanges.Put(x)
}

// header returns an empty map, which is good until the exchange is recycled.
func (x *exchange) header() http.Header {
	if x.headersUsed++; x.headersUsed > len(x.headers) {
		x.headers = append(x.headers, http.Header{})
	}
	return x.headers[x.headersUsed-1]
}

// newExchange translates the request, with only the named headers.
func newExchange(c fiber.Ctx, headers []string) *exchange {
	x, request := exchanges.Get().(*exchange), c.Request()
	r := http.Request{
		Method: c.Method(),
		URL:    &url.URL{Path: string(request.URI().Path()), RawQuery: string(request.URI().QueryString())},
		Host:   string(request.Header.Host()),
		Header: x.header(),
	}
	for name, value := range request.Header.All() {
		isName := func(wanted string) bool { return len(wanted) == len(name) && bytes.EqualFold([]byte(wanted), name) }
		if i := slices.IndexFunc(headers, isName); i >= 0 {
			r.Header[headers[i]] = append(r.Header[headers[i]], string(value))
		}
	}
	// Without a stream the header may be out of date: the body was chunked, or
	// has been replaced. But a multipart body has been parsed, and asking for
	// its bytes would encode it again.
	r.ContentLength = max(-1, int64(request.Header.ContentLength()))
	if !request.IsBodyStream() && (r.ContentLength <= 0 || len(request.Header.MultipartFormBoundary()) == 0) {
		r.ContentLength = int64(len(request.Body()))
	}
	x.c, x.r, x.route = c, *r.WithContext(c.Context()), c.Route()
	return x
}

func (x *exchange) Request() *http.Request { return &x.r }
func (x *exchange) Pattern() string        { return x.route.Path }
func (x *exchange) Value(name string) any  { return x.c.Locals(name) }

// Fix is for Use and Group, whose middleware fiber runs as a route of its own.
func (x *exchange) Fix() string {
	if x.c.Matched() {
		return ""
	}
	return guard.OnTheRoute
}

func (x *exchange) Param(name string) (string, bool) {
	value := x.c.Params(name)
	if decoded, err := url.PathUnescape(value); err == nil && decoded != value && !x.c.App().Config().UnescapePath {
		value = decoded
	}
	if name == "*" || name == "+" {
		name += "1" // fiber numbers its wildcards
	}
	return value, value != "" || slices.ContainsFunc(x.route.Params, func(own string) bool { return strings.EqualFold(own, name) })
}

func (x *exchange) Next(r *http.Request) bool {
	defer x.c.SetContext(x.r.Context())
	x.c.SetContext(r.Context())
	if accepted := x.r.Header[fiber.HeaderAcceptEncoding]; accepted != nil && r.Header[fiber.HeaderAcceptEncoding] == nil {
		header := &x.c.Request().Header
		header.Del(fiber.HeaderAcceptEncoding)
		defer header.Set(fiber.HeaderAcceptEncoding, strings.Join(accepted, ", "))
	}
	x.err = x.c.Next()
	failed := x.err != nil
	if failed && x.w.WantsErrors() {
		x.err = x.c.App().ErrorHandler(x.c, x.err)
	}
	// A response starts out as an empty 200, so that is no answer yet.
	if response := x.c.Response(); response.StatusCode() != http.StatusOK || response.IsBodyStream() || len(response.Body()) > 0 {
		x.w.Code = response.StatusCode()
	}
	return failed
}

func (x *exchange) Target() string { return x.c.OriginalURL() }

func (x *exchange) Query() url.Values   { return collect(x.c.Request().URI().QueryArgs().All()) }
func (x *exchange) Cookies() url.Values { return collect(x.c.Request().Header.Cookies()) }

// Body is decompressed, as it is for fiber's binders.
func (x *exchange) Body(limit int64) ([]byte, error) {
	appLimit := int64(x.c.App().Config().BodyLimit)
	if err := x.bound(min(limit, appLimit)); err != nil {
		return nil, err
	}
	body := x.c.Body()
	if x.c.Response().StatusCode() == http.StatusRequestEntityTooLarge { // how fiber says that it grew too large
		return nil, &http.MaxBytesError{Limit: appLimit}
	}
	return body, nil
}

func (x *exchange) Form(isMultipart bool, limit int64) (*multipart.Form, error) {
	if err := x.bound(limit); err != nil {
		return nil, err
	}
	if !isMultipart {
		var args fasthttp.Args
		args.ParseBytes(x.c.BodyRaw())
		return &multipart.Form{Value: collect(args.All())}, nil
	}
	return x.c.MultipartForm()
}

// bound refuses a stream that is over limit, and has to read one of unknown
// length to tell. There is a stream only under StreamRequestBody.
func (x *exchange) bound(limit int64) (err error) {
	switch request := x.c.Request(); {
	case !request.IsBodyStream():
	case x.r.ContentLength > limit:
		err = &http.MaxBytesError{Limit: limit}
	case x.r.ContentLength < 0:
		var body []byte
		if body, err = io.ReadAll(http.MaxBytesReader(nil, io.NopCloser(request.BodyStream()), limit)); err == nil {
			request.SetBodyRaw(body)
		}
	}
	return err
}

func collect(pairs iter.Seq2[[]byte, []byte]) url.Values {
	values := url.Values{}
	for name, value := range pairs {
		values.Add(string(name), string(value))
	}
	return values
}
