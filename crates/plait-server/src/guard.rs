//! Who may call the server.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderName,
        header::{AUTHORIZATION, HOST, ORIGIN},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::{
    Options, api,
    problem::{Problem, Result},
    server::Shared,
};

/// Keeps out other sites' pages before any work is done, and words and logs every refusal.
pub async fn admit(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let route = request.uri().path().to_owned();
    let response = match check_site(&shared.options, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(problem) => problem.into_response(),
    };
    let Some(problem) = response.extensions().get::<Problem>() else { return response };
    shared.report_refusal(&route, problem);
    let mut worded = api::error_response(&route, problem);
    worded.headers_mut().extend(response.into_parts().0.headers);
    worded
}

fn check_site(options: &Options, headers: &HeaderMap) -> Result<()> {
    let text =
        |name: HeaderName| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let host = text(HOST);
    if let Some(host) = host.as_deref().filter(|host| !is_own_host(options, host)) {
        return Err(Problem::ForeignHost(host.into()));
    }
    let Some(origin) = text(ORIGIN) else { return Ok(()) };
    let site = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
    let is_own_page = site.zip(host).is_some_and(|(site, host)| site.eq_ignore_ascii_case(&host));
    let is_allowed = |allowed: &String| allowed.trim_end_matches('/').eq_ignore_ascii_case(&origin);
    if is_own_page || options.allowed_origins.iter().any(is_allowed) {
        return Ok(());
    }
    Err(Problem::ForeignOrigin(origin.into()))
}

/// A site can point its own name at this machine, and its pages then count as the server's own. It
/// cannot do that with an address.
fn is_own_host(options: &Options, host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    let is_own_address =
        |address: IpAddr| address.is_loopback() || !options.address.ip().is_loopback();
    let names = options.allowed_hosts.iter().map(String::as_str);
    name.parse().is_ok_and(is_own_address)
        || names.chain(["localhost"]).any(|allowed| allowed.eq_ignore_ascii_case(name))
}

/// Lets a browser read responses for any origin that [`admit`] has let through.
pub fn cross_origin() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
}

pub async fn check_key(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let has_key = |key: &String| {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let bearer = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let mut sent = bearer.map(|(_, token)| token).into_iter().chain(header("x-api-key"));
        sent.any(|sent| sent.trim().as_bytes().ct_eq(key.as_bytes()).into())
    };
    if !shared.options.api_key.as_ref().is_none_or(has_key) {
        return Err(Problem::Unauthorized);
    }
    Ok(next.run(request).await)
}
