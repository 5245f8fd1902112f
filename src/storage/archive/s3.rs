//! A [`Store`] in S3, or in a server that speaks its protocol.
//!
//! The endpoint and the keys come from the `AWS_*` variables. No error holds a key, and no request
//! goes to an instance's metadata service unless that has been asked for.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{
    ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
};
use tokio::runtime::{Builder, Runtime};

use super::{Condition, Object, Store, StoreError};
use crate::auth::provider::provider;
use crate::settings::ArchiveUrl;

/// The client tries again only briefly, since its callers do too, and say why meanwhile.
const RETRIES: usize = 3;
const RETRY_TIME: Duration = Duration::from_secs(5);
const CONCURRENCY: usize = 4;
/// The longest part of a server's answer that an error repeats.
const MAX_MESSAGE_CHARS: usize = 400;

/// Requests have threads of their own, so that they neither delay senders nor depend on the caller
/// being outside a runtime.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).thread_name("archive-http");
    builder.enable_all().build()
});

pub struct S3 {
    url: ArchiveUrl,
    prefix: Path,
    client: Arc<AmazonS3>,
    secrets: Vec<String>,
}

/// The `AWS_*` variables that the client knows. An empty one counts as not set.
fn variables(all: impl Iterator<Item = (String, String)>) -> BTreeMap<String, (Key, String)> {
    let known = |(name, value): (String, String)| {
        let key = name.to_ascii_lowercase().parse().ok()?;
        (name.starts_with("AWS_") && !value.is_empty()).then_some((name, (key, value)))
    };
    all.filter_map(known).collect()
}

/// Refuses what the client would panic over, or print. The value is never repeated.
fn check(name: &str, key: Key, value: &str) -> Result<(), StoreError> {
    let fault = match key {
        Key::Endpoint | Key::S3Endpoint => match reqwest::Url::parse(value) {
            Ok(url) if url.password().is_some() || !url.username().is_empty() => {
                "must not hold keys: put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            }
            Ok(url)
                if matches!(url.scheme(), "http" | "https")
                    && url.query().or(url.fragment()).is_none()
                    && value.parse::<hyper::Uri>().is_ok() =>
            {
                return Ok(());
            }
            _ => "must be a URL such as https://s3.example.com",
        },
        Key::Region | Key::DefaultRegion
            if !(value.bytes()).all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b)) =>
        {
            "must be a name such as us-east-1"
        }
        Key::AccessKeyId | Key::Token if !value.bytes().all(|b| b.is_ascii_graphic()) => {
            "has a space, a line break or another character that no key has"
        }
        _ => return Ok(()),
    };
    Err(StoreError(format!("{name} {fault}")))
}

impl S3 {
    /// Makes no request. With `instance_credentials`, keys that the environment lacks are asked of
    /// the machine's or the container's credential service.
    pub fn new(url: &ArchiveUrl, instance_credentials: bool) -> Result<S3, StoreError> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let all = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let variables = variables(all);
        let value = |wanted| {
            let mut all = variables.values();
            all.find_map(|(key, value)| (*key == wanted).then_some(value))
        };
        let has_keys = value(Key::AccessKeyId).and(value(Key::SecretAccessKey));
        if has_keys.is_none() && !instance_credentials {
            return Err(StoreError(format!(
                "there are no keys for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                 turn archive_instance_credentials on"
            )));
        }
        let endpoint = value(Key::S3Endpoint).or(value(Key::Endpoint));
        let is_plain = endpoint.is_some_and(|url| url.to_ascii_lowercase().starts_with("http:"));
        // A machine that only talks plain HTTP need not have root certificates.
        let options =
            ClientOptions::new().with_no_system_certificates(is_plain && has_keys.is_some());
        let mut builder = AmazonS3Builder::new().with_client_options(options);
        for (name, (key, value)) in &variables {
            check(name, *key, value)?;
            builder = builder.with_config(*key, value);
        }
        let allows_http = variables.get("AWS_ALLOW_HTTP");
        if is_plain && allows_http.and_then(|(_, on)| crate::settings::parse_bool(on)) != Some(true)
        {
            let message = "the endpoint uses plain HTTP: use HTTPS, or set AWS_ALLOW_HTTP=true";
            return Err(StoreError(message.to_owned()));
        }
        let is_secret = |name: &str| {
            ["KEY", "TOKEN", "PROXY_URL"]
                .iter()
                .any(|w| name.contains(w))
        };
        let secrets = variables.iter().filter(|(name, _)| is_secret(name));
        let secrets: Vec<_> = secrets.map(|(_, (_, value))| value.clone()).collect();
        // This fails only if the process has a provider already.
        let _ = (*provider()).clone().install_default();
        let retry = RetryConfig {
            max_retries: RETRIES,
            retry_timeout: RETRY_TIME,
            ..RetryConfig::default()
        };
        let built = builder
            .with_bucket_name(&url.bucket)
            .with_retry(retry)
            .build();
        let unusable = |error: Error| {
            let reason = describe(&error, &secrets);
            StoreError(format!("could not set up a client for {url}: {reason}"))
        };
        Ok(S3 {
            prefix: Path::parse(&url.prefix).map_err(|error| unusable(error.into()))?,
            client: Arc::new(built.map_err(unusable)?),
            url: url.clone(),
            secrets,
        })
    }

    fn path(&self, key: &str) -> Path {
        let parts = self.prefix.parts().chain(key.split('/').map(Into::into));
        parts.collect()
    }

    /// Runs a request, and says what it was for if it fails.
    fn run<T: Send + 'static>(
        &self,
        action: &str,
        key: &str,
        request: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, StoreError> {
        let failed =
            |reason| StoreError(format!("could not {action} {}/{key}: {reason}", self.url));
        let runtime = RUNTIME
            .as_ref()
            .map_err(|error| failed(error.to_string()))?;
        let (reply, answer) = mpsc::channel();
        runtime.spawn(async move { drop(reply.send(request.await)) });
        let answer = answer
            .recv()
            .map_err(|_| failed("the client failed".to_owned()))?;
        answer.map_err(|error| failed(describe(&error, &self.secrets)))
    }
}

/// The code in an S3 server's error document.
fn error_code(text: &str) -> Option<&str> {
    let code = text.split_once("<Code>")?.1.split_once("</Code>")?.0;
    (code.len() < 64 && code.bytes().all(|b| b.is_ascii_alphanumeric())).then_some(code)
}

/// Why a request failed. A server's answer is left out, since it can repeat the request's headers.
fn describe(error: &Error, secrets: &[String]) -> String {
    let text = error.to_string();
    let code = error_code(&text);
    let meaning = match (code, error) {
        (Some("NoSuchBucket"), _) => "the bucket does not exist",
        (Some("RequestTimeTooSkewed"), _) => "this machine's clock differs from the store's",
        (Some("AuthorizationHeaderMalformed" | "PermanentRedirect"), _) => {
            "the bucket is in another region; check AWS_REGION"
        }
        (_, Error::PermissionDenied { .. } | Error::Unauthenticated { .. }) => {
            "the store refuses the keys; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and \
             their rights on the bucket"
        }
        (Some(_), _) => "the store answers with an error",
        (None, _) => return innermost(error, secrets),
    };
    code.map_or(meaning.to_owned(), |code| format!("{meaning} ({code})"))
}

/// The first cause of an error that has no code: a refused connection, a timeout or a status.
fn innermost(mut error: &dyn std::error::Error, secrets: &[String]) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let mut text = error.to_string();
    if let Some((_, status)) = text.split_once("status code: ") {
        let status = status.split(':').next().unwrap_or_default();
        return format!("the store answers with HTTP status {status}");
    }
    for secret in secrets {
        text = text.replace(secret, "[hidden]");
    }
    text.chars().take(MAX_MESSAGE_CHARS).collect()
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::NotFound { .. })
        && error_code(&error.to_string()) != Some("NoSuchBucket")
}

fn fault(reason: impl Into<String>) -> Error {
    Error::Generic {
        store: "S3",
        source: reason.into().into(),
    }
}

fn version(tag: Option<String>) -> Result<String, Error> {
    tag.ok_or_else(|| fault("the store gives no ETag"))
}

impl Store for S3 {
    fn url(&self) -> String {
        self.url.to_string()
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Object>, StoreError> {
        let (client, path) = (self.client.clone(), self.path(key));
        self.run("read", key, async move {
            let found = match client.get(&path).await {
                Err(error) if is_absent(&error) => return Ok(None),
                found => found?,
            };
            if found.meta.size > max_bytes {
                return Err(fault(format!(
                    "it is damaged: it has more than {max_bytes} bytes"
                )));
            }
            let version = version(found.meta.e_tag.clone())?;
            let bytes = found.bytes().await?;
            Ok(Some(Object { bytes, version }))
        })
    }

    fn put(
        &self,
        key: &str,
        bytes: Bytes,
        condition: Condition<'_>,
    ) -> Result<Option<String>, StoreError> {
        let (client, path) = (self.client.clone(), self.path(key));
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Version(tag) => PutMode::Update(UpdateVersion {
                e_tag: Some(tag.to_owned()),
                version: None,
            }),
        };
        let is_conditional = condition != Condition::Always;
        self.run("write", key, async move {
            match client.put_opts(&path, bytes.into(), mode.into()).await {
                Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) if is_conditional => {
                    Ok(None)
                }
                put => version(put?.e_tag).map(Some),
            }
        })
    }

    fn delete(&self, keys: &[String]) -> Result<(), StoreError> {
        let Some(first) = keys.first() else {
            return Ok(());
        };
        let paths: Vec<_> = keys.iter().map(|key| Ok(self.path(key))).collect();
        let client = self.client.clone();
        self.run("delete", first, async move {
            let mut deleted = client.delete_stream(futures::stream::iter(paths).boxed());
            while let Some(result) = deleted.next().await {
                match result {
                    Err(error) if !is_absent(&error) => return Err(error),
                    _ => {}
                }
            }
            Ok(())
        })
    }

    fn list(&self, directory: &str) -> Result<Vec<String>, StoreError> {
        let (client, path) = (self.client.clone(), self.path(directory));
        let skipped = path.as_ref().len() - directory.len();
        self.run("list", directory, async move {
            let key = |found: object_store::ObjectMeta| {
                (found.location.as_ref().get(skipped..).unwrap_or_default()).to_owned()
            };
            client.list(Some(&path)).map_ok(key).try_collect().await
        })
    }

    fn concurrency(&self) -> usize {
        CONCURRENCY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_an_answer_that_can_hold_a_key_is_repeated() {
        let secrets = ["AKIAOURS".to_owned()];
        let answer = "Server returned non-2xx status code: 400 Bad Request: ";
        for (body, expected) in [
            (
                "<Error><Code>ExpiredToken</Code><Token-0>AKIAOURS</Token-0></Error>",
                "the store answers with an error (ExpiredToken)",
            ),
            (
                "a proxy's page: AKIAOURS",
                "the store answers with HTTP status 400 Bad Request",
            ),
        ] {
            assert_eq!(
                describe(&fault(format!("{answer}{body}")), &secrets),
                expected
            );
        }
        assert_eq!(describe(&fault("bad AKIAOURS"), &secrets), "bad [hidden]");
    }

    #[test]
    fn a_variable_that_cannot_work_is_named_and_not_repeated() {
        for (key, value) in [
            (Key::Endpoint, "https://id:hush@127.0.0.1"),
            (Key::Endpoint, "hush:9000"),
            (Key::Endpoint, "http://127.0.0.1/a hush"),
            (Key::Region, "hush/1"),
            (Key::AccessKeyId, "hush\n"),
        ] {
            let error = check("AWS_X", key, value).unwrap_err().0;
            assert!(
                error.starts_with("AWS_X ") && !error.contains("hush"),
                "{error}"
            );
        }
        assert_eq!(
            check("AWS_X", Key::Endpoint, "http://127.0.0.1:9000"),
            Ok(())
        );
    }
}
