use std::collections::HashMap;

use serde_json::json;

use crate::{Reply, Request, basic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    None,
    /// As Docker Hub: every request needs a token, and anyone can get one, though it may open nothing.
    Bearer,
    /// As ECR: a private repository needs a login with each request.
    Basic,
}

pub(super) enum Refusal {
    NoCredential,
    BadCredential,
    NotAllowed,
}

/// Users, tokens, and who may read what.
#[derive(Default)]
pub(super) struct Access {
    passwords: HashMap<String, String>,
    readers: HashMap<String, Vec<String>>,
    tokens: HashMap<String, Token>,
    issued: usize,
}

struct Token {
    user: Option<String>,
    scopes: Vec<String>,
}

impl Access {
    pub(super) fn set_user(&mut self, user: &str, password: &str) {
        self.passwords.insert(user.into(), password.into());
    }

    pub(super) fn make_private(&mut self, repository: &str, readers: &[&str]) {
        self.readers.insert(repository.into(), readers.iter().map(ToString::to_string).collect());
    }

    pub(super) fn make_public(&mut self, repository: &str) {
        self.readers.remove(repository);
    }

    pub(super) fn issue(&mut self, user: Option<&str>, scopes: Vec<String>) -> String {
        self.issued += 1;
        let token = format!("secret-token-{}-{:06}", user.unwrap_or("anonymous"), self.issued);
        self.tokens.insert(token.clone(), Token { user: user.map(Into::into), scopes });
        token
    }

    pub(super) fn expire_tokens(&mut self) {
        self.tokens.clear();
    }

    /// Whose valid login or token the request carries.
    pub(super) fn user(&self, request: &Request) -> Option<String> {
        if let Some(token) = self.token(request) {
            return token.user.clone();
        }
        let given = |name: &str, value: &str| request.parameter(name).is_some_and(|given| given == value);
        let known = self.passwords.iter().find(|(user, password)| {
            request.authorization() == Some(&basic(user, password))
                || (given("username", user) && given("password", password))
                || given("refresh_token", password)
        });
        known.map(|(user, _)| user.clone())
    }

    fn token(&self, request: &Request) -> Option<&Token> {
        self.tokens.get(request.authorization()?.strip_prefix("Bearer ")?)
    }

    /// The realm's answer, to a GET or to an OAuth POST.
    pub(super) fn log_in(&mut self, request: &Request) -> Reply {
        if request.user.is_none() && (request.authorization().is_some() || request.method == "POST") {
            return Reply::error(401, "UNAUTHORIZED");
        }
        let scopes = request.parameters("scope").collect::<Vec<_>>().join(" ");
        let token = self.issue(request.user.as_deref(), scopes.split(' ').map(Into::into).collect());
        let field = if request.method == "POST" { "access_token" } else { "token" };
        Reply::json(200, &json!({ field: token, "expires_in": 300 }))
    }

    pub(super) fn check(&self, auth: Auth, request: &Request, repository: &str) -> Result<(), Refusal> {
        let allowed = self
            .readers
            .get(repository)
            .is_none_or(|readers| request.user.as_ref().is_some_and(|user| readers.contains(user)));
        let in_scope = |token: &Token| {
            repository.is_empty() || token.scopes.contains(&format!("repository:{repository}:pull"))
        };
        match (auth, request.authorization(), self.token(request)) {
            (Auth::None, ..) => Ok(()),
            (Auth::Basic, None, _) if allowed && !repository.is_empty() => Ok(()),
            (_, None, _) => Err(Refusal::NoCredential),
            (Auth::Basic, ..) if request.user.is_none() => Err(Refusal::BadCredential),
            (Auth::Basic, ..) if allowed => Ok(()),
            (Auth::Bearer, _, None) => Err(Refusal::BadCredential),
            (Auth::Bearer, _, Some(token)) if allowed && in_scope(token) => Ok(()),
            _ => Err(Refusal::NotAllowed),
        }
    }
}
