# shellcheck shell=sh
# Adds MUSTER_CA_CERTIFICATES to what the runner, git, curl, Node and Python trust. Needs no root.
ca=$(mktemp -d) || exit 81
printf %s "$MUSTER_CA_CERTIFICATES" >"$ca/private.pem"
unset MUSTER_CA_CERTIFICATES
cat "$ca/private.pem" "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" /etc/pki/tls/certs/ca-bundle.crt \
  >"$ca/all.pem" 2>/dev/null
export NODE_EXTRA_CA_CERTS="$ca/private.pem" SSL_CERT_FILE="$ca/all.pem" GIT_SSL_CAINFO="$ca/all.pem" \
  CURL_CA_BUNDLE="$ca/all.pem" REQUESTS_CA_BUNDLE="$ca/all.pem"
