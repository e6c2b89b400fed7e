//! Tells a webhook of restarts, holds and the end, in a form that Slack takes.

use rankrun_model::{Cause, FORMAT, RunInfo, Summary};
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};
use ureq::http::Uri;
use ureq::tls::{Certificate, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(4);
/// The job holds its allocation while it follows `Retry-After`.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const MOST_REQUESTS: usize = 6;

#[derive(Clone)]
pub struct Webhook {
    pub url: String,
    pub name: String,
    pub run: RunInfo,
}

impl Webhook {
    fn message(&self, event: &str, news: &str, cause: Option<&Cause>) -> Value {
        let why = cause
            .map(|cause| format!("\n{} ({})", cause.what, cause.kind))
            .unwrap_or_default();
        let text = format!("{} (run {}): {news}{why}", self.name, self.run.id);
        // In Slack, `<!channel>` in a program's error would call everyone.
        let text = text
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        json!({"text": text, "format": FORMAT, "event": event, "run_id": self.run.id, "run_dir": rankrun_text::from_os(&self.run.dir), "cause": cause})
    }

    pub fn restart(&self, cause: &Cause, counted: &str) -> Value {
        self.message("restart", counted, Some(cause))
    }

    pub fn held(&self, summary: &Summary, hold: Duration) -> Value {
        self.message(
            "held",
            &format!("failed, and held for {}", rankrun_text::duration(hold)),
            summary.cause.as_ref(),
        )
    }

    pub fn end(&self, summary: &Summary) -> Value {
        let state = summary.state.name();
        let mut message = self.message(
            state,
            &format!("{state} with exit status {}", summary.exit_code),
            summary.cause.as_ref(),
        );
        message["exit_code"] = summary.exit_code.into();
        message
    }

    /// Gives a warning if it fails. That never holds the address, which is a secret.
    pub async fn post(&self, message: Value) -> Option<String> {
        let url = self.url.clone();
        let why = rankrun_sys::tasks::on_thread(move || deliver(url, &message.to_string()))
            .await
            .ok()?
            .err()?;
        Some(format!("warning: the webhook request failed: {why}"))
    }
}

/// It trusts the system's certificates, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, and also
/// Mozilla's, since a container may have none.
fn client() -> ureq::Agent {
    // It fails only where it has been done before.
    #[expect(
        deprecated,
        reason = "a webhook needs no post-quantum keys, whose library takes minutes to build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let system = rustls_native_certs::load_native_certs().certs;
    let roots = system
        .iter()
        .chain(webpki_root_certs::TLS_SERVER_ROOT_CERTS)
        .map(|root| Certificate::from_der(root).to_owned());
    let tls = TlsConfig::builder().root_certs(roots.into()).build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(TIMEOUT))
        .max_redirects(0)
        .http_status_as_error(false)
        .build()
        .into()
}

fn retry_after(header: &str) -> Option<Duration> {
    let until = || {
        Some(
            httpdate::parse_http_date(header)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        )
    };
    header.parse().ok().map(Duration::from_secs).or_else(until)
}

/// `None` where the message would lose its encryption, or the place cannot be told.
fn redirected(url: &str, location: &str) -> Option<String> {
    let (from, to): (Uri, Uri) = (url.parse().ok()?, location.parse().ok()?);
    match (from.scheme_str()?, to.scheme_str()) {
        (scheme, None) if location.starts_with('/') => {
            Some(format!("{scheme}://{}{location}", from.authority()?))
        }
        (_, Some("https")) | ("http", Some("http")) => Some(location.into()),
        _ => None,
    }
}

/// Only a status of 2xx is a delivery. One failure is tried again, and so is each that names a time.
fn deliver(mut url: String, message: &str) -> Result<(), String> {
    let (client, mut patience, mut has_failed) = (client(), LONGEST_WAIT, false);
    let mut why = String::new();
    for _ in 0..MOST_REQUESTS {
        match client
            .post(&url)
            .content_type("application/json")
            .send(message)
        {
            Err(ureq::Error::BadUri(_) | ureq::Error::Http(_)) => {
                return Err("its address is malformed".into());
            }
            Err(error) => why = error.to_string().replace(&url, "its address"),
            Ok(answer) if answer.status().is_success() => return Ok(()),
            Ok(answer) => {
                let (status, header) = (answer.status(), |name| {
                    answer.headers().get(name)?.to_str().ok()
                });
                why = format!("http status: {}", status.as_u16());
                if status.is_redirection() {
                    // The other redirects turn a POST into a GET, which carries no message.
                    let target =
                        header("location").filter(|_| matches!(status.as_u16(), 307 | 308));
                    url = target
                        .and_then(|location| redirected(&url, location))
                        .ok_or_else(|| {
                            format!("{why}, a redirect; give the address that it leads to")
                        })?;
                    continue;
                } else if let Some(wait) = header("retry-after").and_then(retry_after) {
                    patience = patience.checked_sub(wait).ok_or_else(|| {
                        format!(
                            "{why}, and it asks for a wait of {}",
                            rankrun_text::duration(wait)
                        )
                    })?;
                    std::thread::sleep(wait);
                    continue;
                }
            }
        }
        if std::mem::replace(&mut has_failed, true) {
            break;
        }
    }
    Err(why)
}
