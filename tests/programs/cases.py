"""Real programs, each with a little real work. docs/programs.md lists them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    program: str
    ecosystem: str
    work: str
    command: str  # a shell script, run inside the jail and outside
    prints: str  # a part of its output that shows that the work was done
    files: dict = field(default_factory=dict)  # by path in the workspace, or under ~/
    prepare: str = ""  # run once beforehand, outside


def pom(name, rest):
    start = "<project><modelVersion>4.0.0</modelVersion>"
    return f"{start}<artifactId>{name}</artifactId>{rest}</project>"


ANSWER_C = '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 7); }\n'
COORDINATES = "<groupId>com.example</groupId><version>42</version>"
GIT_IDENTITY = "[user]\nname = Tester\nemail = tester@example.com\n"
GIT_DATES = "export GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000'\n"

# fmt: off
CASES = [
    Case(
        "gcc", "C and C++", "Compiles and runs a program under AddressSanitizer",
        "gcc -fsanitize=address main.c -o main && ./main", "42", {"main.c": ANSWER_C},
    ),
    Case(
        "g++", "C and C++", "Compiles and runs a program with a thread",
        "g++ -pthread main.cc -o main && ./main", "42",
        {"main.cc": '#include <cstdio>\n#include <thread>\n'
                    'int main() { std::thread([] { puts("42"); }).join(); }\n'},
    ),
    Case(
        "make", "C and C++", "Builds in parallel, then finds nothing left to do",
        "make -j2 main && make main && ./main", "up to date", {"main.c": ANSWER_C},
    ),
    Case(
        "cmake", "C and C++", "Configures, builds and tests a project",
        "cmake -B build >/dev/null && cmake --build build && ctest --test-dir build | grep passed",
        "100% tests passed",
        {"main.c": ANSWER_C,
         "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(app C)\n"
                           "add_executable(main main.c)\nenable_testing()\nadd_test(runs main)\n"},
    ),
    Case(
        "python", "Python", "Maps a function over a pool of processes",
        "python pool.py", "[1, 2, 3]",
        {"pool.py": "import multiprocessing\nif __name__ == '__main__':\n"
                    "    with multiprocessing.Pool(2) as pool:\n"
                    "        print(pool.map(abs, [-1, -2, -3]))\n"},
    ),
    Case(
        "pip", "Python", "Installs a wheel into a new virtual environment",
        "/usr/bin/python3 -m venv env && env/bin/pip install -q --no-index *.whl"
        " && env/bin/python -m answer",
        "42",
        {"wheel/answer.py": "print(42)\n",
         "wheel/answer-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: answer\nVersion: 1\n",
         "wheel/answer-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
         "wheel/answer-1.dist-info/RECORD": ""},
        "cd wheel && python -m zipfile -c ../answer-1-py3-none-any.whl *",
    ),
    Case(
        "pytest", "Python", "Runs a test that uses a temporary folder",
        "pytest -qq --disable-plugin-autoload -rp", "PASSED",
        {"test_it.py": "def test_it(tmp_path):\n    assert (tmp_path / 'f').write_text('x')\n"},
    ),
    Case(
        "node", "JavaScript", "Fetches from its own HTTP server",
        "node main.mjs", "42",
        {"main.mjs": "import http from 'http'\n"
                     "const server = http.createServer((_, reply) => reply.end('42'))\n"
                     "await new Promise(ready => server.listen(0, '127.0.0.1', ready))\n"
                     "const reply = await fetch(`http://127.0.0.1:${server.address().port}`)\n"
                     "console.log(await reply.text())\nprocess.exit()\n"},
    ),
    Case(
        "npm", "JavaScript", "Installs offline from the user's cache, and runs a script",
        "npm ci --offline --silent && npm test --silent", "42",
        {"package.json": '{"scripts": {"test": "node -p \\"require(\'answer\')\\""}}',
         "~/.npmrc": "update-notifier=false\naudit=false\n",
         "answer/package.json": '{"name": "answer", "version": "1.0.0"}',
         "answer/index.js": "module.exports = 42\n"},
        "npm pack ./answer && npm install ./answer-1.0.0.tgz && rm -r answer* node_modules\n"
        "sed -i 's|file:answer-|https://example.com/answer-|' package.json package-lock.json",
    ),
    Case(
        "java", "Java", "Compiles, packs and runs a program that loads the trusted certificates",
        "javac Main.java && jar cfe app.jar Main Main.class && java -jar app.jar", "true",
        {"Main.java": "import javax.net.ssl.*;\npublic class Main {\n"
                      "public static void main(String[] arguments) throws Exception {\n"
                      '  var trust = TrustManagerFactory.getInstance("PKIX");\n'
                      "  trust.init((java.security.KeyStore) null);\n"
                      "  var manager = (X509TrustManager) trust.getTrustManagers()[0];\n"
                      "  System.out.println(manager.getAcceptedIssuers().length > 0);\n}}\n"},
    ),
    Case(
        "mvn", "Java", "Resolves a parent project offline from the user's repository",
        # Java takes the home folder from /etc/passwd, which outside names the real one.
        "MAVEN_OPTS=-Duser.home=$HOME mvn -B -o validate | grep -E 'Building|BUILD|ERROR'",
        "Building app 42",
        {"pom.xml": pom("app", f"<parent><artifactId>base</artifactId>{COORDINATES}</parent>"),
         "~/.m2/repository/com/example/base/42/base-42.pom":
             pom("base", f"{COORDINATES}<packaging>pom</packaging>")},
    ),
    Case(
        "go", "Go", "Builds and runs a program offline from the user's module cache",
        "go build && ./app 2>&1", "42",
        {"go.mod": "module app\ngo 1.21\nrequire example.com/answer v1.0.0\n",
         "main.go": 'package main\nimport "example.com/answer"\n'
                    "func main() { println(answer.Value) }\n",
         "~/source/example.com/answer@v1.0.0/answer.go": "package answer\nconst Value = 42\n",
         "~/proxy/example.com/answer/@v/v1.0.0.mod": "module example.com/answer\n",
         "~/proxy/example.com/answer/@v/v1.0.0.info": '{"Version": "v1.0.0"}'},
        "(cd ~/source && jar cMf ~/proxy/example.com/answer/@v/v1.0.0.zip */*/answer.go)\n"
        "export GOPROXY=file://$HOME/proxy GOSUMDB=off GOFLAGS=-modcacherw\n"
        "go mod download && go mod tidy && rm -r ~/source ~/proxy",
    ),
    Case(
        "cargo", "Rust", "Builds and runs a program offline from the user's git dependencies",
        "cargo run --offline --quiet", "42",
        {"Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n',
         "src/main.rs": 'fn main() { println!("{}", answer::VALUE) }\n',
         "~/.gitconfig": GIT_IDENTITY,
         "~/answer/Cargo.toml": '[package]\nname = "answer"\nversion = "1.0.0"\n',
         "~/answer/src/lib.rs": "pub const VALUE: u8 = 42;\n"},
        "(cd ~/answer && git init && git add . && git commit -m answer)\n"
        "printf '[dependencies]\\nanswer = { git = \"file://%s\" }\\n' ~/answer >>Cargo.toml\n"
        "cargo fetch && rm -rf ~/answer",
    ),
    Case(
        "ruby", "Ruby", "Turns YAML into JSON",
        "ruby -ryaml -rjson -e 'puts YAML.load_file(\"in.yaml\").to_json'", '{"answer":42}',
        {"in.yaml": "answer: 42\n"},
    ),
    Case(
        "gem", "Ruby", "Builds a gem, installs it and loads it",
        "gem build -q --silent a.gemspec 2>/dev/null && gem install -lN -i gems answer-1.gem"
        " && GEM_HOME=gems ruby -ranswer -e 'p ANSWER'",
        "42",
        {"lib/answer.rb": "ANSWER = 42\n",
         "a.gemspec": "Gem::Specification.new('answer', '1') { |s| s.summary = 'An answer'\n"
                      "s.authors = ['Tester']; s.files = ['lib/answer.rb'] }\n"},
    ),
    Case(
        "php", "PHP", "Calls an extension that its settings load",
        "php -r 'var_dump(ctype_digit(\"1\")); echo implode(\" \", get_loaded_extensions());'",
        "bool(true)",
    ),
    Case(
        "prove", "Perl", "Runs a test suite",
        "prove | grep Result", "PASS",
        {"t/a.t": "use Test::More; use POSIX; is(floor(42.5), 42); done_testing;\n"},
    ),
    Case(
        "Rscript", "R", "Fits a model and plots it",
        "Rscript -e 'coef(lm(dist ~ speed, cars)); pdf(\"p.pdf\"); plot(cars); dev.off()'"
        " && pdftotext p.pdf - | grep dist",
        "3.932409",
    ),
    Case(
        "lua", "Lua", "Writes and reads a temporary file",
        "lua5.4 -e 'f = io.tmpfile(); f:write(6 * 7); f:seek(\"set\"); print(f:read())'", "42",
    ),
    Case(
        "pdflatex", "TeX", "Typesets a document",
        "pdflatex -interaction=batchmode a.tex && pdftotext a.pdf -", "The answer",
        {"a.tex": "\\documentclass{article}\\begin{document}The answer is $42$.\\end{document}\n"},
    ),
    Case(
        "soffice", "Documents", "Converts a document to PDF",
        "soffice --headless --convert-to pdf a.txt && pdftotext a.pdf -", "The answer is 42",
        {"a.txt": "The answer is 42.\n"},
    ),
    Case(
        "ImageMagick", "Documents", "Draws text in an installed font",
        "convert-im6 -font DejaVu-Sans label:42 a.png && identify-im6 -format '%m %#' a.png", "PNG",
    ),
    Case(
        "chromium", "Browsers", "Runs a page's script, with `--headless --no-sandbox`",
        # Its log has times and process ids.
        "chromium --headless --no-sandbox --dump-dom a.html 2>log || cat log", "<p>42</p>",
        {"a.html": "<script>document.write(`<p>${6 * 7}</p>`)</script>"},
    ),
    Case(
        "sqlite3", "Databases", "Fills and queries a database in WAL mode",
        "sqlite3 a.db 'pragma journal_mode = wal; insert into t values (40); select sum(n) from t'",
        "42", prepare="sqlite3 a.db 'create table t (n); insert into t values (2)'",
    ),
    Case(
        "git", "git", "Renames a folder and commits as the user, with the user's ignore list",
        GIT_DATES + "git mv old new && git add -A && git commit -qm move"
        " && git log -1 --name-status --format='%H %an'",
        "Tester",
        {"old/a": "a\n", "notes.swp": "", "~/.gitconfig": GIT_IDENTITY,
         "~/.config/git/ignore": "*.swp\n"},
        "git init && git add old && git commit -m first",
    ),
    Case(
        "git-lfs", "git", "Stages a large file as a pointer",
        "git add -A && git show :data.bin", "oid sha256:",
        {"data.bin": "data\n", ".gitattributes": "*.bin filter=lfs -text\n"},
        "git init && git lfs install --skip-repo",
    ),
    Case(
        "mise", "Version managers", "Runs the version that the project pins, through a shim",
        "node", "the pinned node",
        {".tool-versions": "node 1.2.3\n",
         "~/.local/share/mise/installs/node/1.2.3/bin/node": "#!/bin/sh\necho the pinned node\n"},
        "chmod +x ~/.local/share/mise/installs/node/1.2.3/bin/node && mise reshim",
    ),
    Case(
        "tar", "Unix tools", "Packs and unpacks a folder with xz, keeping modes and links",
        "tar cJf a.tar.xz d && mkdir out && tar xf a.tar.xz -C out && stat -c '%A %Y %N' out/d/*",
        "-rwxr-x---", {"d/a": "a\n"}, "chmod 750 d/a && ln -s a d/link",
    ),
    Case(
        "openssl", "Unix tools", "Makes a certificate and verifies it",
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=example.com -keyout k -out c 2>log"
        " && openssl verify -CAfile c c",
        "c: OK",
    ),
    Case(
        "jq", "Unix tools", "Sums a field of JSON Lines",
        "jq -s 'map(.n) | add' a.jsonl", "42", {"a.jsonl": '{"n": 40}\n{"n": 2}\n'},
    ),
]
# fmt: on
