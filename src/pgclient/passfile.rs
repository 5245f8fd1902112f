//! `.pgpass`: lines of `host:port:database:user:password`, of which the first match counts.

use std::os::unix::fs::PermissionsExt;

use super::conninfo::{Conninfo, Host, Password};

impl Conninfo {
    /// The password with which a relay follows its upstream. Does blocking I/O.
    pub fn own_password(&self) -> Option<Password> {
        let mut hosts = self.hosts.iter();
        let password = hosts.find_map(|host| self.password_for(host, "replication"));
        if let Some(path) =
            (self.passfile.as_ref()).filter(|_| self.names_passfile && password.is_none())
            && let Err(error) = std::fs::File::open(path)
        {
            tracing::warn!(
                "could not open password file \"{}\": {error}",
                path.display()
            );
        }
        password
    }

    /// The password for `database`, which is `replication` for a physical connection. The file is
    /// read each time, so a changed password needs no restart.
    pub fn password_for(&self, host: &Host, database: &str) -> Option<Password> {
        if self.password.is_some() {
            return self.password.clone();
        }
        let path = self.passfile.as_ref()?;
        let metadata = path.metadata().ok().filter(|found| found.is_file())?;
        if metadata.permissions().mode() & 0o077 != 0 {
            tracing::warn!(
                "password file \"{}\" is ignored because others can access it: run chmod 600 on it",
                path.display()
            );
            return None;
        }
        let content = std::fs::read(path).ok()?;
        let default_socket = matches!(&*host.name, "/tmp" | "/var/run/postgresql");
        let name = if default_socket {
            "localhost"
        } else {
            &host.name
        };
        let port = host.port.to_string();
        find(&content, [name, &port, database, &self.user])
    }
}

fn find(content: &[u8], wanted: [&str; 4]) -> Option<Password> {
    let content = content.strip_prefix(b"\xef\xbb\xbf").unwrap_or(content);
    let lines = content.split(|&byte| byte == b'\n' || byte == b'\r');
    let password = lines
        .filter(|line| !line.starts_with(b"#"))
        .find_map(|mut line| {
            let matches = wanted.iter().all(|wanted| {
                let any = line.starts_with(b"*:");
                take_field(&mut line) == wanted.as_bytes() || any
            });
            matches.then(|| take_field(&mut line))
        });
    password.filter(|bytes| !bytes.is_empty()).map(Password)
}

fn take_field(line: &mut &[u8]) -> Vec<u8> {
    let mut field = Vec::new();
    while let Some(&byte) = line.split_off_first() {
        match byte {
            b':' => break,
            b'\\' => field.push(*line.split_off_first().unwrap_or(&byte)),
            _ => field.push(byte),
        }
    }
    field
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let content = b"#*:*:*:*:no\r\nh:1:replication:u:a\\:b\\\\\r\n\\*:*:*:*:star\n\
            \\:\\:1:*:*:u:six\n*:*:app:*:any:rest\n";
        let found = |wanted| find(content, wanted).map(|password| password.0);
        assert_eq!(found(["h", "1", "replication", "u"]).unwrap(), b"a:b\\");
        assert_eq!(found(["::1", "2", "app", "u"]).unwrap(), b"six");
        assert_eq!(found(["h", "1", "app", "v"]).unwrap(), b"any");
        assert_eq!(found(["h", "2", "replication", "u"]), None);
    }
}
