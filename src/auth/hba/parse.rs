//! Turns a line's fields into a rule. Where PostgreSQL refuses a line too, the words are its own.

use walrelay_wire::PgResult;

use super::hosts::{Hosts, Network, numeric};
use super::names::{Name, needs_membership};
use super::tokens::{Line, Place, Token};
use super::{CertificateCheck, Database, Method, Rule, Transport};

/// PostgreSQL's methods that ask another service about the client.
const FOREIGN_METHODS: [&str; 8] = [
    "ident", "gss", "sspi", "pam", "bsd", "ldap", "radius", "oauth",
];

pub fn rule(line: Line) -> PgResult<Rule> {
    let place = &line.place;
    let mut fields = Fields {
        place,
        rest: line.fields.into_iter(),
    };
    let transport = fields.transport()?;
    let databases = fields.list("database specification", database)?;
    let users = fields.list("role specification", Name::parse_role)?;
    let hosts = match transport {
        Transport::Local => Hosts::All,
        _ => fields.hosts()?,
    };
    let method = fields.method(transport)?;
    let mut rule = Rule {
        place: place.clone(),
        transport,
        databases,
        users,
        hosts,
        method,
        certificate: (method == Method::Cert).then_some(CertificateCheck::VerifyFull),
        by_subject: false,
        map: None,
    };
    for option in fields.rest.flatten() {
        set_option(&mut rule, &option.text).map_err(|fault| place.fault(fault))?;
    }
    Ok(rule)
}

fn database(token: Token, place: &Place) -> PgResult<Database> {
    Ok(match token.keyword() {
        Some("replication") => Database::Replication,
        Some("sameuser") => Database::SameUser,
        Some(word @ ("samerole" | "samegroup")) => return Err(needs_membership(word, place)),
        _ => Database::Named(Name::parse(token, place)?),
    })
}

struct Fields<'a> {
    place: &'a Place,
    rest: std::vec::IntoIter<Vec<Token>>,
}

impl Fields<'_> {
    fn next(&mut self, what: &str) -> PgResult<Vec<Token>> {
        (self.rest.next()).ok_or_else(|| self.place.fault(format!("end-of-line before {what}")))
    }

    fn list<T>(&mut self, what: &str, parse: fn(Token, &Place) -> PgResult<T>) -> PgResult<Vec<T>> {
        let tokens = self.next(what)?.into_iter();
        tokens.map(|token| parse(token, self.place)).collect()
    }

    /// PostgreSQL has one name for a field that is `missing`, and another for a `repeated` one.
    fn single(&mut self, missing: &str, repeated: &str) -> PgResult<Token> {
        let several = format!("multiple values specified for {repeated}");
        let [token] = (self.next(missing)?.try_into()).map_err(|_| self.place.fault(several))?;
        Ok(token)
    }

    fn transport(&mut self) -> PgResult<Transport> {
        let word = self.single("connection type", "connection type")?.text;
        Ok(match &*word {
            "local" => Transport::Local,
            "host" | "hostnogssenc" => Transport::Tcp,
            "hostssl" => Transport::Tls,
            "hostnossl" => Transport::PlainTcp,
            "hostgssenc" => Transport::Gss,
            _ => {
                let message = format!("invalid connection type \"{}\"", visible(&word));
                let hint = "A rule starts with local, host, hostssl or hostnossl.";
                return Err(self.place.fault(message).with_hint(hint));
            }
        })
    }

    fn hosts(&mut self) -> PgResult<Hosts> {
        let (place, token) = (
            self.place,
            self.single("IP address specification", "host address")?,
        );
        match token.keyword() {
            Some("all") => return Ok(Hosts::All),
            Some("samehost") => return Ok(Hosts::SameHost),
            Some("samenet") => return Ok(Hosts::SameNet),
            _ => {}
        }
        let text = &token.text;
        let network = if let Some((address, length)) = text.split_once('/') {
            let address = numeric(address).ok_or_else(|| {
                place.fault(format!(
                    "specifying both host name and CIDR mask is invalid: \"{text}\""
                ))
            })?;
            (length.parse().ok())
                .and_then(|length| Network::prefixed(address, length))
                .ok_or_else(|| place.fault(format!("invalid CIDR mask in address \"{text}\"")))?
        } else if let Some(address) = numeric(text) {
            let hint = "Specify an address range in CIDR notation, or provide a separate netmask.";
            let mask = self.single("netmask specification", "netmask");
            let mask = mask.map_err(|error| error.with_hint(hint))?.text;
            let invalid = || (place.fault(format!("invalid IP mask \"{mask}\""))).with_hint(hint);
            Network::masked(address, numeric(&mask).ok_or_else(invalid)?)
                .ok_or_else(|| place.fault("IP address and mask do not match"))?
        } else {
            return Ok(Hosts::Named(text.to_ascii_lowercase()));
        };
        Ok(Hosts::Network(network))
    }

    fn method(&mut self, transport: Transport) -> PgResult<Method> {
        let word = (self.single("authentication method", "authentication type")?).text;
        let invalid = format!("invalid authentication method \"{}\"", visible(&word));
        let hint = "walrelay has trust, reject, scram-sha-256, cert and peer.";
        let fault = |message: &str| self.place.fault(message);
        match &*word {
            "trust" => Ok(Method::Trust),
            "reject" => Ok(Method::Reject),
            // Every password here is a SCRAM verifier, and no client is asked for the plain text.
            "scram-sha-256" | "md5" | "password" => Ok(Method::Scram),
            "cert" if transport == Transport::Tls => Ok(Method::Cert),
            "cert" => Err(fault(
                "cert authentication is only supported on hostssl connections",
            )),
            "peer" | "ident" if transport == Transport::Local => Ok(Method::Peer),
            "peer" => Err(fault(
                "peer authentication is only supported on local sockets",
            )),
            other if FOREIGN_METHODS.contains(&other) => {
                Err(fault(&format!("{invalid}: not supported by walrelay")).with_hint(hint))
            }
            _ => Err(fault(&invalid).with_hint(hint)),
        }
    }
}

/// Shows what only looks like a space, or like nothing, in a word that should be a keyword.
fn visible(word: &str) -> String {
    word.escape_debug().to_string()
}

fn set_option(rule: &mut Rule, option: &str) -> Result<(), String> {
    let (name, value) = (option.split_once('='))
        .ok_or_else(|| format!("authentication option not in name=value format: {option}"))?;
    match (name, value) {
        ("map", _) if !matches!(rule.method, Method::Cert | Method::Peer) => {
            let methods = "authentication methods peer and cert";
            return Err(format!(
                "authentication option \"map\" is only valid for {methods}"
            ));
        }
        ("map", _) => rule.map = (!value.is_empty()).then(|| value.to_owned()),
        ("clientcert" | "clientname", _) if rule.transport != Transport::Tls => {
            return Err(format!(
                "{name} can only be configured for \"hostssl\" rows"
            ));
        }
        ("clientcert", "verify-full") => rule.certificate = Some(CertificateCheck::VerifyFull),
        ("clientcert", "verify-ca") if rule.method == Method::Cert => {
            return Err(
                "clientcert only accepts \"verify-full\" when using \"cert\" authentication".into(),
            );
        }
        ("clientcert", "verify-ca") => rule.certificate = Some(CertificateCheck::VerifyCa),
        ("clientname", "CN" | "DN") => rule.by_subject = value == "DN",
        ("clientcert" | "clientname", _) => {
            return Err(format!("invalid value for {name}: \"{value}\""));
        }
        _ => {
            return Err(format!(
                "unrecognized authentication option name: \"{name}\""
            ));
        }
    }
    Ok(())
}
