//! How requests reach a forge.

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};

/// The largest reply that Muster reads. A page of a hundred runs is about 2 MB.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// The reply is over the size limit. A smaller page might fit.
    #[error("the reply is larger than {} MiB", MAX_REPLY_BYTES >> 20)]
    TooLarge,
    /// The text says why there was no reply.
    #[error("{0}")]
    NoReply(String),
}

#[async_trait]
pub trait Transport: Send + Sync {
    /// Sends the request once, and follows no redirect.
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, SendError>;
}

#[cfg(feature = "network")]
pub use network::Network;

#[cfg(feature = "network")]
mod network {
    use std::sync::OnceLock;

    use tokio::sync::Semaphore;

    use super::*;
    use crate::error::with_causes;

    /// A reply over this size counts as large. A scan reads many pages at once, and the function's memory holds only
    /// a few large ones.
    const LARGE_REPLY_BYTES: usize = 2 << 20;
    const MAX_LARGE_REPLIES: usize = 2;

    /// The real transport. Its HTTP client is built on first use, because a webhook is answered without it.
    pub struct Network {
        further_authorities: Vec<reqwest::Certificate>,
        client: OnceLock<reqwest::Result<reqwest::Client>>,
        large_replies: Semaphore,
    }

    impl Default for Network {
        fn default() -> Self {
            Self {
                further_authorities: Vec::new(),
                client: OnceLock::new(),
                large_replies: Semaphore::new(MAX_LARGE_REPLIES),
            }
        }
    }

    impl Network {
        /// Trusts the certificates in `pem` as well as the system's.
        pub fn trusting(pem: &[u8]) -> Result<Self, String> {
            let further_authorities =
                reqwest::Certificate::from_pem_bundle(pem).map_err(|error| with_causes(&error))?;
            if further_authorities.is_empty() {
                return Err("it holds no PEM certificate".into());
            }
            Ok(Self { further_authorities, ..Self::default() })
        }

        /// Returns a transport for a stand-in on loopback, which needs no proxy and no certificates.
        pub fn loopback() -> Self {
            Self { client: builder().no_proxy().tls_certs_only([]).build().into(), ..Self::default() }
        }

        fn client(&self) -> Result<&reqwest::Client, String> {
            let build = || builder().tls_certs_merge(self.further_authorities.clone()).build();
            self.client.get_or_init(build).as_ref().map_err(|error| with_causes(error))
        }
    }

    fn builder() -> reqwest::ClientBuilder {
        reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            // A connection that sat through a Lambda freeze is likely dead.
            .pool_idle_timeout(std::time::Duration::from_secs(20))
    }

    #[async_trait]
    impl Transport for Network {
        async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, SendError> {
            let failed = |error: reqwest::Error| SendError::NoReply(with_causes(&error.without_url()));
            let mut reply = self
                .client()
                .map_err(SendError::NoReply)?
                .execute(request.try_into().map_err(failed)?)
                .await
                .map_err(failed)?;
            let mut body = Vec::new();
            let mut permit = None;
            while let Some(chunk) = reply.chunk().await.map_err(failed)? {
                if body.len() + chunk.len() > MAX_REPLY_BYTES {
                    return Err(SendError::TooLarge);
                }
                if permit.is_none() && body.len() + chunk.len() > LARGE_REPLY_BYTES {
                    permit = self.large_replies.acquire().await.ok();
                    // Growing by doubling could take twice the limit.
                    body.reserve_exact(MAX_REPLY_BYTES - body.len());
                }
                body.extend_from_slice(&chunk);
            }
            Ok(Response::from(reply).map(|_| body.into()))
        }
    }
}
