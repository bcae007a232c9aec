//! TLS in front of the stand-ins. Plain HTTP would hide most of a cold start.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_RSA_SHA256};
use tempfile::NamedTempFile;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

const BUFFER: usize = 64 << 10;

/// TLS proxies for the stand-ins. Dropping this value closes their ports.
pub struct Https {
    certificate: CertificateDer<'static>,
    key: KeyPair,
    roots: NamedTempFile,
    listeners: JoinSet<()>,
}

impl Https {
    /// Creates the certificates with RSA keys, because AWS uses RSA.
    pub fn new(system_roots: &Path) -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "Muster's benchmarks");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate_for(&PKCS_RSA_SHA256)?)?;
        let key = KeyPair::generate_for(&PKCS_RSA_SHA256)?;
        let certificate = CertificateParams::new(["127.0.0.1".into()])?.signed_by(&key, &authority)?.into();

        let system_roots = std::fs::read_to_string(system_roots).with_context(|| {
            format!("cannot read {}; name a PEM bundle with --roots", system_roots.display())
        })?;
        let roots = NamedTempFile::new()?;
        std::fs::write(&roots, system_roots + &authority.pem())?;
        Ok(Self { certificate, key, roots, listeners: JoinSet::new() })
    }

    /// Returns the variable that makes a client trust the benchmark's root as well as the system's.
    pub fn variable(&self) -> (String, String) {
        ("SSL_CERT_FILE".into(), self.roots.path().display().to_string())
    }

    /// Returns a new address for the server at `url`. A TLS session cannot be resumed at another address.
    pub fn in_front_of(&mut self, url: &str) -> Result<String> {
        let key = PrivatePkcs8KeyDer::from(self.key.serialize_der()).into();
        let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.clone()], key)?;
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let server = url.replace("http://", "");
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let listener = socket.listen(1024)?;
        let address = listener.local_addr()?;
        self.listeners.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, acceptor.clone(), server.clone()));
            }
        });
        Ok(format!("https://{address}"))
    }
}

async fn relay(client: TcpStream, acceptor: TlsAcceptor, server: String) -> std::io::Result<(u64, u64)> {
    client.set_nodelay(true)?;
    let (mut client, mut server) = tokio::try_join!(acceptor.accept(client), TcpStream::connect(server))?;
    server.set_nodelay(true)?;
    copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await
}
