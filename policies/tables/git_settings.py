"""The git settings that run no program, write no file of their choosing and send nothing elsewhere.

Taken from git-config(1). Whatever is not listed is assumed to do one of those things.
"""

# Sections that are inert in all their subsections, but for the names given.
SECTIONS = {
    **dict.fromkeys(
        (
            *("add", "advice", "am", "apply", "author", "blame", "checkout", "clean", "color", "column"),
            *("commitgraph", "committer", "fastimport", "feature", "fsck", "grep", "i18n", "index", "log"),
            *("lsrefs", "mailinfo", "mailmap", "maintenance", "notes", "pack", "pretty", "receive"),
            *("reftable", "repack", "rerere", "revert", "showbranch", "sparse", "splitindex", "stash"),
            *("status", "tag", "uploadarchive", "uploadpackfilter", "user", "versionsort", "worktree"),
            "safe",  # git ignores it in a repository's own config
        ),
        "",
    ),
    "commit": "template",  # copies any file into the user's next message
    "fetch": "bundleuri",  # an address
    "gc": "recentobjectshook repackfilter repackfilterto",  # a program; these move objects away
    "pull": "twohead octopus",  # git runs `git-merge-NAME`
    "push": "pushoption",  # forges act on these
    "rebase": "instructionformat",  # a line break in it adds `exec` lines to the list of steps
    "transfer": "bundleuri",  # lets a server name other addresses
    "uploadpack": "packobjectshook",  # a program
}
# The inert names of other sections. `*` stands for any subsection.
NAMES = {
    "branch": "autosetupmerge autosetuprebase sort",
    "branch.*": "merge rebase description vscode-merge-base gh-merge-base github-pr-base-branch "
    "github-pr-owner-number",
    "clone": "defaultremotename rejectshallow filtersubmodules",
    "core": "abbrev attributesfile autocrlf bare bigfilethreshold checkroundtripencoding checkstat "
    "commentchar commentstring commitgraph compression createobject deltabasecachelimit eol excludesfile "
    "filemode filesreflocktimeout fscache fsmonitorhookversion fsync fsyncmethod fsyncobjectfiles "
    "hidedotfiles ignorecase ignorestat logallrefupdates longpaths loosecompression maxtreedepth "
    "multipackindex notesref packedgitlimit packedgitwindowsize packedrefstimeout precomposeunicode "
    "preloadindex quotepath repositoryformatversion safecrlf sharedrepository sparsecheckout "
    "sparsecheckoutcone splitindex symlinks trustctime untrackedcache usereplacerefs warnambiguousrefs "
    "whitespace",
    "diff": "algorithm autorefreshindex colormoved colormovedws context dirstat dstprefix ignoresubmodules "
    "indentheuristic interhunkcontext mnemonicprefix noprefix orderfile relative renamelimit renames "
    "srcprefix statgraphwidth statnamewidth submodule suppressblankempty wordregex wserrorhighlight",
    "diff.*": "algorithm binary cachetextconv funcname wordregex xfuncname",
    "difftool": "prompt trustexitcode",
    "extensions": "objectformat compatobjectformat refstorage worktreeconfig preciousobjects "
    "relativeworktrees",
    "filter.*": "required",
    "format": "attach coverfromdescription coverletter encodeemailheaders filenamemaxlength forceinbodyfrom "
    "from noprefix notes numbered pretty signature signoff subjectprefix thread useautobase",
    "gpg": "format",
    "http": "lowspeedlimit lowspeedtime maxrequests minsessions postbuffer useragent version",
    "http.*": "lowspeedlimit lowspeedtime maxrequests minsessions postbuffer useragent version",
    "init": "defaultbranch defaultobjectformat defaultrefformat",
    "interactive": "singlekey",
    "lfs": "repositoryformatversion concurrenttransfers fetchexclude fetchinclude locksverify",
    "lfs.*": "access locksverify",
    "merge": "autostash branchdesc conflictstyle defaulttoupstream directoryrenames ff log renamelimit "
    "renames renormalize stat suppressdest verbosity verifysignatures",
    "merge.*": "name",
    "mergetool": "hideresolved keepbackup keeptemporaries prompt writetotemp",
    "protocol": "version",
    "remote.*": "fetch followremotehead gh-resolved partialclonefilter promisor prune prunetags "
    "skipdefaultupdate skipfetchall tagopt",
    "submodule": "active alternateerrorstrategy alternatelocation fetchjobs propagatebranches recurse",
    "submodule.*": "active branch fetchrecursesubmodules ignore shallow",
}
_FALSE = ("false", "no", "off", "0", "")
# Settings that can name a program, with the values that do not.
VALUES = {
    "core.fsmonitor": (*_FALSE, "true"),
    "core.pager": ("", "cat"),
    "submodule.*.update": ("checkout", "rebase", "merge", "none"),
    "branch.*.mergeoptions": ("--ff", "--no-ff", "--ff-only", "--no-edit", "--no-commit", "--squash"),
    "merge.*.driver": ("true",),  # keeps our side
}


def covers(key: str, value: str) -> bool:
    """`key` is in lower case, with `*` for its subsection."""
    group, _, name = key.rpartition(".")
    section = group.partition(".")[0]
    if section in SECTIONS:
        return name not in SECTIONS[section].split()
    if group == "pager":
        return value in _FALSE
    return value in VALUES.get(key, ()) or name in NAMES.get(group, "").split()
