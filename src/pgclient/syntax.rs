//! The two spellings of a connection string: `key=value` pairs and a URI.
//!
//! A password that is quoted badly spills into its neighbours, so errors quote no text.

type Pairs = Vec<(String, String)>;

pub fn parse(text: &str) -> Result<Pairs, &'static str> {
    let mut schemes = ["postgresql://", "postgres://"].into_iter();
    match schemes.find_map(|scheme| text.trim().strip_prefix(scheme)) {
        Some(rest) => uri(rest),
        None => pairs(text),
    }
}

fn pairs(text: &str) -> Result<Pairs, &'static str> {
    let mut pairs = Pairs::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (key, value) = rest
            .split_once('=')
            .filter(|(key, _)| !key.trim_end().contains(char::is_whitespace))
            .ok_or("a word is not followed by \"=\"; a value with spaces needs single quotes")?;
        let value = value.trim_start();
        let quoted = value.starts_with('\'');
        let mut chars = value[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                None if quoted => return Err("a quote is not closed"),
                None => break,
                Some('\'') if quoted => break,
                Some(c) if c.is_ascii_whitespace() && !quoted => break,
                Some('\\') => value.extend(chars.next()),
                Some(c) => value.push(c),
            }
        }
        pairs.push((key.trim_end().to_owned(), value));
        rest = chars.as_str().trim_start();
    }
    Ok(pairs)
}

fn uri(text: &str) -> Result<Pairs, &'static str> {
    let (text, query) = text.split_once('?').unwrap_or((text, ""));
    let (authority, database) = text.split_once('/').unwrap_or((text, ""));
    if database.contains('@') {
        return Err("in a URI, write \"/\" in a password as %2F and \"@\" in a name as %40");
    }
    let (account, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = account.split_once(':').unwrap_or((account, ""));
    let (mut names, mut ports) = (Vec::new(), Vec::new());
    for host in hosts.split(',') {
        let (name, port) = match host.strip_prefix('[') {
            Some(rest) => match rest.split_once(']') {
                Some((name, "")) => (name, ""),
                Some((name, port)) if port.starts_with(':') => (name, &port[1..]),
                _ => return Err("an IPv6 address is written as [ADDRESS] or [ADDRESS]:PORT"),
            },
            None => host.split_once(':').unwrap_or((host, "")),
        };
        names.push(name);
        ports.push(port);
    }
    let (names, ports) = (names.join(","), ports.join(","));
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &names),
        ("port", &ports),
        ("dbname", database),
    ];
    let mut pairs = Pairs::new();
    for (key, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
        pairs.push((key.to_owned(), unescape(value)?));
    }
    for parameter in query.split('&').filter(|text| !text.is_empty()) {
        pairs.push(match parameter.split_once('=') {
            // JDBC's spelling, which libpq accepts too.
            Some(("ssl", "true")) => ("sslmode".into(), "require".into()),
            Some((key, value)) => (unescape(key)?, unescape(value)?),
            None => return Err("a parameter of the URI has no \"=\""),
        });
    }
    Ok(pairs)
}

fn unescape(text: &str) -> Result<String, &'static str> {
    let mut bytes = text.bytes();
    let mut out = Vec::new();
    while let Some(mut byte) = bytes.next() {
        if byte == b'%' {
            let mut digit = || char::from(bytes.next()?).to_digit(16);
            byte = match (digit(), digit()) {
                (Some(high), Some(low)) if high + low > 0 => (high << 4 | low) as u8,
                _ => return Err("the URI has a bad percent escape; write \"%\" itself as %25"),
            };
        }
        out.push(byte);
    }
    String::from_utf8(out).map_err(|_| "the URI's percent escapes are not UTF-8")
}
