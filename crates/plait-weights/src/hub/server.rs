//! The three requests that a download needs: the latest commit, its files, and their bytes.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Hub;
use super::cache::{Blob, Listing, is_hash};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
/// A page lists 1,000 files.
const MAX_PAGES: usize = 100;

/// Why a request came to nothing.
pub enum Failure {
    /// Trying again may help.
    Passing(String),
    Final(String),
}

/// One repository on the server.
pub struct Server<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    id: &'a str,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl<'a> Server<'a> {
    pub fn new(hub: &'a Hub, id: &'a str) -> Server<'a> {
        // `ring` lacks post-quantum key exchange, but is far less C to build than the default.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let connect = Some(hub.timeout.min(Duration::from_secs(10)));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("plait/", env!("CARGO_PKG_VERSION")))
            // Large files come from other hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(connect)
            .timeout_connect(connect)
            .timeout_per_read(Some(hub.timeout));
        let endpoint = hub.endpoint.trim_end_matches('/');
        Server { agent: config.build().into(), endpoint, token: hub.token.as_deref(), id }
    }

    /// The commit of the main branch, and its files.
    pub fn listing(&self) -> Result<(String, Listing), Failure> {
        let api = format!("api/models/{}", self.id);
        let Revision { sha } = self.json(self.get(&format!("{api}/revision/main"), 0)?)?;
        if !is_hash(&sha) {
            return Err(Failure::Final(format!("{} gave {sha:?} as a commit", self.endpoint)));
        }
        let (mut files, mut query) = (BTreeMap::new(), "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let page = self.get(&format!("{api}/tree/{sha}?{query}"), 0)?;
            let next = next_query(&page);
            let entries: Vec<Entry> = self.json(page)?;
            files.extend(
                entries.into_iter().filter(|entry| entry.r#type == "file").map(Entry::blob),
            );
            match next {
                Some(next) => query = next,
                None => return Ok((sha, Listing::new(files))),
            }
        }
        Err(Failure::Final(format!("its list of files runs past {MAX_PAGES} pages")))
    }

    /// A file's bytes, and where they start: at `from`, or at 0 if the server cannot resume.
    pub fn file(&self, commit: &str, name: &str, from: u64) -> Result<(u64, impl Read), Failure> {
        let path = format!("{}/resolve/{commit}/{}", self.id, utf8_percent_encode(name, ESCAPED));
        let response = self.get(&path, from)?;
        let start = if response.status() == 206 { from } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn get(&self, path: &str, from: u64) -> Result<Response<Body>, Failure> {
        let Server { endpoint, id, .. } = self;
        let mut request = self.agent.get(format!("{endpoint}/{path}"));
        if let Some(token) = self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => Failure::Final(format!(
                "{endpoint} answered {status} for {id}: check the name, and for a private or gated \
                 model accept its terms and set HF_TOKEN"
            )),
            ureq::Error::StatusCode(status) => {
                Failure::Passing(format!("{endpoint} answered {status}"))
            }
            error => Failure::Passing(format!("{endpoint} cannot be reached: {error}")),
        })
    }

    fn json<T: DeserializeOwned>(&self, mut response: Response<Body>) -> Result<T, Failure> {
        let bad =
            |error: String| Failure::Final(format!("{} gave a bad reply: {error}", self.endpoint));
        let body = response.body_mut().read_to_vec().map_err(|error| bad(error.to_string()))?;
        serde_json::from_slice(&body).map_err(|error| bad(error.to_string()))
    }
}

impl Entry {
    fn blob(self) -> (String, Blob) {
        let (lfs_sha256, lfs_size) = self.lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
        let size = lfs_size.unwrap_or(self.size);
        (self.path, Blob { size, blob_id: self.oid, lfs_sha256, lfs_size, xet_hash: self.xet_hash })
    }
}

/// Only the query of the link to the next page, so that the server cannot send the token elsewhere.
fn next_query(page: &Response<Body>) -> Option<String> {
    let links = page.headers().get("link")?.to_str().ok()?;
    let next = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.split_once('?')?.1.to_owned())
}
