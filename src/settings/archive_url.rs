//! The value of `archive_url`: a bucket, and a prefix in it.

use std::fmt;
use std::str::FromStr;

use super::invalid::Invalid;
use super::kinds::Kind;

const MAX_PREFIX_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArchiveUrl {
    pub bucket: String,
    /// Without a slash at either end. It can be empty.
    pub prefix: String,
}

impl FromStr for ArchiveUrl {
    /// It never repeats the text, in which somebody may have put keys.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<ArchiveUrl, &'static str> {
        if text.contains(['@', '?']) {
            return Err("The URL takes neither keys nor options. They go in AWS_* variables.");
        }
        let rest = text.trim().strip_prefix("s3://");
        let rest = rest.ok_or("The URL has the form s3://BUCKET/PREFIX.")?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = prefix.trim_end_matches('/');
        let is_name = |name: &str| {
            let allowed = |b: u8| b.is_ascii_alphanumeric() || b"._-=".contains(&b);
            !matches!(name, "" | "." | "..") && name.bytes().all(allowed)
        };
        if !is_name(bucket) || bucket.len() > 255 {
            return Err("A bucket's name has letters, numbers, dots and hyphens.");
        }
        if prefix.len() > MAX_PREFIX_BYTES || !(prefix.is_empty() || prefix.split('/').all(is_name))
        {
            return Err(
                "A prefix has up to 512 bytes: names of letters, numbers and ._-= between slashes.",
            );
        }
        let (bucket, prefix) = (bucket.to_owned(), prefix.to_owned());
        Ok(ArchiveUrl { bucket, prefix })
    }
}

impl fmt::Display for ArchiveUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.prefix.is_empty() { "" } else { "/" };
        write!(f, "s3://{}{slash}{}", self.bucket, self.prefix)
    }
}

pub struct Bucket;

impl Kind for Bucket {
    type Value = ArchiveUrl;

    fn parse(&self, text: &str) -> Result<ArchiveUrl, Invalid> {
        text.parse().map_err(Invalid::Unshown)
    }

    fn show(&self, value: &ArchiveUrl) -> String {
        value.to_string()
    }
}

#[cfg(test)]
mod tests {
    use crate::settings::Settings;

    #[test]
    fn a_url_is_normalised_and_a_bad_one_is_not_repeated() {
        let mut settings = Settings::default();
        for (text, shown) in [
            ("s3://b/", "s3://b"),
            (" s3://b.c/x/y=1/", "s3://b.c/x/y=1"),
        ] {
            settings.set("archive_url", text).unwrap();
            assert_eq!(settings.archive_url.as_ref().unwrap().to_string(), shown);
        }
        for text in [
            "s3://id:hush@b/p",
            "s3://b/p?key=hush",
            "gs://hush",
            "s3:///hush",
            "s3://b/../hush",
        ] {
            let error = settings.set("archive_url", text).unwrap_err().to_string();
            assert!(
                error.contains("archive_url") && !error.contains("hush"),
                "{error}"
            );
        }
    }
}
