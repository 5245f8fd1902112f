//! Whether a server's or a client's certificate leads to a trusted root.
//!
//! rustls judges first. It refuses much that libpq takes: version 1, a server's certificate that
//! is also a CA's, and every algorithm that ring lacks. Those chains are walked here. The walk
//! refuses a constraint that it does not check itself, such as one on names.
//!
//! rustls applies a CA's name constraints to alternative names only, but a server may be named by
//! its common name. So a CA whose constraints forbid that name is withheld from rustls.

use std::sync::Arc;

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, RootCertStore};
use x509_cert::der::Decode;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5280::{ID_KP_CLIENT_AUTH, ID_KP_SERVER_AUTH};
use x509_cert::ext::pkix::constraints::name::GeneralSubtrees;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    BasicConstraints, CertificatePolicies, ExtendedKeyUsage, KeyUsage, NameConstraints,
    SubjectAltName,
};

use super::certificate::Certificate;
use super::provider::provider;
use super::signature::{fault, unsupported};

/// Bounds the signatures that the other side can make us check.
const MAX_INTERMEDIATES: usize = 8;

type Verdict = Result<(), CertificateError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Server,
    Client,
}

pub fn verify(
    holder: Holder,
    roots: &[CertificateDer<'_>],
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    now: UnixTime,
) -> Verdict {
    let (der, is_root) = (leaf, roots.contains(leaf));
    let leaf = Certificate::parse(der).ok_or(CertificateError::BadEncoding)?;
    if holder == Holder::Client {
        check_client_use(&leaf)?;
    }
    // A client's own certificate may be among the roots. That must not let it issue others. Nor
    // does rustls look at what a root is made out for.
    let is_authority = |root: &&CertificateDer<'_>| {
        let may_issue = |root| is_ca(&root, now) && check_purpose(holder, &root).is_ok();
        holder == Holder::Server || Certificate::parse(root).is_some_and(may_issue)
    };
    let roots = Vec::from_iter(roots.iter().filter(is_authority).cloned());
    let hosts = leaf.hosts_in_subject();
    let usable = |ca: &&CertificateDer<'_>| hosts.is_empty() || may_certify(ca, &hosts);
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().filter(usable).cloned());
    let issuers: Vec<_> = intermediates.iter().filter(usable).cloned().collect();
    if rustls_accepts(holder, store, der, &issuers, now) {
        return Ok(());
    }
    leaf.check_validity(now)?;
    if is_root {
        return Ok(());
    }
    let intermediates = parse_all(&intermediates[..intermediates.len().min(MAX_INTERMEDIATES)]);
    walk(holder, leaf, intermediates, parse_all(&roots), now)
}

/// Version 1 has no way to say that it is a CA's, and OpenSSL takes such a root for one.
fn is_ca(root: &Certificate<'_>, now: UnixTime) -> bool {
    let fields = root.fields();
    let is_old_root = fields.extensions().is_none() && fields.issuer() == fields.subject();
    root.check_validity(now).is_ok() && (is_old_root || check_may_issue(root).is_ok())
}

fn rustls_accepts(
    holder: Holder,
    roots: RootCertStore,
    leaf: &CertificateDer<'_>,
    issuers: &[CertificateDer<'_>],
    now: UnixTime,
) -> bool {
    let algorithms = provider().signature_verification_algorithms.all;
    match holder {
        Holder::Server => ParsedCertificate::try_from(leaf).is_ok_and(|leaf| {
            verify_server_cert_signed_by_trust_anchor(&leaf, &roots, issuers, now, algorithms)
                .is_ok()
        }),
        Holder::Client => WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider())
            .build()
            .is_ok_and(|verifier| verifier.verify_client_cert(leaf, issuers, now).is_ok()),
    }
}

/// Whether the name constraints of `ca` allow all of `hosts`. Unreadable ones allow nothing.
fn may_certify(ca: &CertificateDer<'_>, hosts: &[&str]) -> bool {
    let constraints = match Certificate::parse(ca).map(|ca| extension::<NameConstraints>(&ca)) {
        Some(Ok(Some(constraints))) => constraints,
        Some(Ok(None)) => return true,
        Some(Err(_)) | None => return false,
    };
    let permitted = domains(constraints.permitted_subtrees);
    let excluded = domains(constraints.excluded_subtrees);
    hosts.iter().all(|host| {
        let host = host.to_ascii_lowercase();
        let contains = |domain: &String| is_within(&host, domain);
        (permitted.is_empty() || permitted.iter().any(contains)) && !excluded.iter().any(contains)
    })
}

/// The DNS names among `subtrees`, in lower case.
fn domains(subtrees: Option<GeneralSubtrees>) -> Vec<String> {
    let bases = subtrees.into_iter().flatten().map(|subtree| subtree.base);
    let domains = bases.filter_map(|base| match base {
        GeneralName::DnsName(domain) => Some(domain.as_str().to_ascii_lowercase()),
        _ => None,
    });
    domains.collect()
}

/// `a.test` covers itself and its subdomains, `.a.test` only the subdomains, and an empty `domain`
/// every host.
fn is_within(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain).is_some_and(|rest| {
        domain.is_empty() || domain.starts_with('.') || rest.is_empty() || rest.ends_with('.')
    })
}

fn parse_all<'a>(list: &'a [CertificateDer<'_>]) -> Vec<Certificate<'a>> {
    (list.iter().filter_map(|der| Certificate::parse(der))).collect()
}

fn walk<'a>(
    holder: Holder,
    mut current: Certificate<'a>,
    mut intermediates: Vec<Certificate<'a>>,
    roots: Vec<Certificate<'a>>,
    now: UnixTime,
) -> Verdict {
    let mut below = 0;
    loop {
        check_extensions(holder, &current)?;
        // What to report if no issuer will do: the last fault of one that had the right name.
        let mut worst = CertificateError::UnknownIssuer;
        let mut passes = |verdict: Verdict| match verdict {
            Ok(()) => true,
            Err(CertificateError::UnknownIssuer) => false,
            Err(error) => {
                worst = error;
                false
            }
        };
        let is_root = |root: &Certificate<'_>| {
            current.verify_issuer(root)?;
            check_unconstrained(root)?;
            check_path_length(root, below)
        };
        if roots.iter().any(|root| passes(is_root(root))) {
            return Ok(());
        }
        let is_next = |issuer: &Certificate<'_>| {
            current.verify_issuer(issuer)?;
            issuer.check_validity(now)?;
            check_may_issue(issuer)?;
            check_path_length(issuer, below)
        };
        let next = intermediates.iter().position(|one| passes(is_next(one)));
        current = intermediates.remove(next.ok_or(worst)?);
        below += 1;
    }
}

fn extension<T: for<'a> Decode<'a> + AssociatedOid>(
    certificate: &Certificate<'_>,
) -> Result<Option<T>, CertificateError> {
    let found = certificate.fields().get_extension::<T>();
    let found = found.map_err(|_| CertificateError::BadEncoding)?;
    Ok(found.map(|(_critical, value)| value))
}

/// Checks the extensions of a certificate below the root.
fn check_extensions(holder: Holder, certificate: &Certificate<'_>) -> Verdict {
    check_unconstrained(certificate)?;
    let understood = [
        BasicConstraints::OID,
        KeyUsage::OID,
        ExtendedKeyUsage::OID,
        SubjectAltName::OID,
        // libpq asks for no policy, so any will do.
        CertificatePolicies::OID,
    ];
    let mut all = certificate.fields().extensions().into_iter().flatten();
    if let Some(other) = all.find(|one| one.critical && !understood.contains(&one.extn_id)) {
        return Err(unsupported("critical extension", other.extn_id));
    }
    check_purpose(holder, certificate)
}

/// As in OpenSSL, a client's key must be one that may sign or agree on a key.
fn check_client_use(leaf: &Certificate<'_>) -> Verdict {
    match extension::<KeyUsage>(leaf)? {
        Some(usage) if !(usage.digital_signature() || usage.key_agreement()) => {
            Err(CertificateError::InvalidPurpose)
        }
        _ => check_purpose(Holder::Client, leaf),
    }
}

fn check_purpose(holder: Holder, certificate: &Certificate<'_>) -> Verdict {
    let purpose = match holder {
        Holder::Server => ID_KP_SERVER_AUTH,
        Holder::Client => ID_KP_CLIENT_AUTH,
    };
    match extension::<ExtendedKeyUsage>(certificate)? {
        Some(uses) if !uses.0.contains(&purpose) => Err(CertificateError::InvalidPurpose),
        _ => Ok(()),
    }
}

fn check_unconstrained(certificate: &Certificate<'_>) -> Verdict {
    match extension::<NameConstraints>(certificate)? {
        Some(_) => Err(fault(
            "the chain breaks its name constraints, or is of a kind in which walrelay cannot \
             check them"
                .into(),
        )),
        None => Ok(()),
    }
}

fn check_may_issue(issuer: &Certificate<'_>) -> Verdict {
    let is_ca = extension::<BasicConstraints>(issuer)?.is_some_and(|basic| basic.ca);
    let may_sign = extension::<KeyUsage>(issuer)?.is_none_or(|usage| usage.key_cert_sign());
    ((is_ca && may_sign).then_some(())).ok_or(CertificateError::InvalidPurpose)
}

/// `below` intermediates lie between `issuer` and the holder's certificate.
fn check_path_length(issuer: &Certificate<'_>, below: u8) -> Verdict {
    match extension::<BasicConstraints>(issuer)?.and_then(|basic| basic.path_len_constraint) {
        Some(most) if below > most => Err(CertificateError::InvalidPurpose),
        _ => Ok(()),
    }
}
