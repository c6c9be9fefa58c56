// Package bucket is a store.Store in S3-compatible storage.
package bucket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"gocloud.dev/blob/s3blob"

	"github.com/rollfarm/rollfarm/internal/store"
)

// ErrLocation marks a location that is written wrongly.
var ErrLocation = errors.New("bad location")

const example = "s3://BUCKET/PREFIX?endpoint=http://HOST:PORT&region=REGION"

// Open returns the store at a path, at file:///PATH, or at s3://BUCKET/PREFIX with the
// options endpoint, region, path_style and timeout. A bucket must exist and answer.
// Nothing is written to it before the first Create.
func Open(ctx context.Context, location string) (store.Store, error) {
	if location == "" {
		return nil, fmt.Errorf("%w: it is empty; name a folder or %s", ErrLocation, example)
	}
	if !strings.Contains(location, "://") {
		path, err := filepath.Abs(location)
		return store.Dir(path), err
	}
	// No message quotes the location, which may hold a password.
	switch u, err := url.Parse(location); {
	case err != nil:
		return nil, fmt.Errorf("%w: it is not a URL; write it like %s", ErrLocation, example)
	case u.User != nil:
		return nil, fmt.Errorf("%w: it holds credentials; put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", ErrLocation)
	case u.Scheme == "file" && (u.Host == "" || u.Host == "localhost") && u.Path != "" && u.RawQuery+u.Fragment == "":
		return store.Dir(filepath.Clean(u.Path)), nil
	case u.Scheme == "s3" && u.Host != "" && u.Port() == "" && u.Fragment == "":
		return openS3(ctx, u)
	}
	return nil, fmt.Errorf("%w: write a path, file:///PATH or %s", ErrLocation, example)
}

type options struct {
	endpoint, region      string
	pathStyle, styleGiven bool
	timeout               time.Duration
}

func parseOptions(rawQuery string) (o options, err error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return o, fmt.Errorf("%w: its options cannot be read; write it like %s", ErrLocation, example)
	}
	o.timeout = 30 * time.Second
	for name := range query {
		ok, value, want := true, query.Get(name), ""
		switch name {
		case "endpoint":
			u, err := url.Parse(value)
			ok = err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Host != "" && u.User == nil
			o.endpoint, want = value, "an http:// or https:// URL without credentials"
		case "region":
			o.region = value
		case "path_style", "use_path_style":
			o.pathStyle, err = strconv.ParseBool(value)
			ok, want = err == nil, "true or false"
		case "timeout":
			o.timeout, err = time.ParseDuration(value)
			ok, want = err == nil && o.timeout > 0, "a time, like 30s"
		default:
			return o, fmt.Errorf("%w: unknown option %.40q; use endpoint, region, path_style or timeout", ErrLocation, name)
		}
		if !ok {
			return o, fmt.Errorf("%w: %s must be %s", ErrLocation, name, want)
		}
	}
	// Unless it is given, the style follows from the endpoint, which the environment may name too.
	o.styleGiven = query.Has("path_style") || query.Has("use_path_style")
	return o, nil
}

func openS3(ctx context.Context, u *url.URL) (store.Store, error) {
	o, err := parseOptions(u.RawQuery)
	if err != nil {
		return nil, err
	}
	settings, err := config.LoadDefaultConfig(ctx)
	if err != nil {
		return nil, fmt.Errorf("read the AWS settings: %w", err)
	}
	client := s3.NewFromConfig(settings, func(c *s3.Options) {
		c.Region = cmp.Or(o.region, c.Region, "us-east-1")
		if o.endpoint != "" {
			c.BaseEndpoint = &o.endpoint
		}
		c.UsePathStyle = o.pathStyle || !o.styleGiven && c.BaseEndpoint != nil
		// Many stores other than Amazon's refuse the newer checksums.
		c.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		c.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		// Amazon answers with this code while another conditional write of the name is under way.
		c.Retryer = retry.AddWithErrorCodes(retry.NewStandard(func(r *retry.StandardOptions) {
			r.MaxBackoff, r.RateLimiter = 500*time.Millisecond, ratelimit.None
		}), "ConditionalRequestConflict")
	})
	b, err := s3blob.OpenBucket(ctx, client, u.Host, &s3blob.Options{RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired})
	if err != nil {
		return nil, err
	}
	root := folder{link: &link{bucket: b, name: u.Host, timeout: o.timeout}}.sub(u.Path)
	if _, err := root.List(ctx, probePrefix); err != nil {
		return nil, fmt.Errorf("%w; check that the bucket exists, and the endpoint, the region and AWS_ACCESS_KEY_ID", err)
	}
	return root, nil
}
