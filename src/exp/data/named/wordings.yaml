# The model-written wordings of each kind of constraint. `[a|b]` is either a or b, and `$name` is one of the phrases.
# A run from an earlier release goes on with those that have no such choice, so leave these as they are, in their order.
phrases:
  reply: "[reply|response|answer|output]"
  Reply: "[Your|The] [reply|response|answer|text]"
  Whole: "[Your whole|The entire|All of your|The full|Your] [reply|response|answer|output]"
  must: "[must|should|has to|needs to]"
  mustnt: "[must not|should not|may not|cannot|shouldn't]"
  Never: "[Do not|Don't|Never|Please do not|You must not|You are not to|You can't]"
  Ensure: "[Make sure|Ensure that|Please make sure that|See that|Be sure]"
wordings:
  existence:
    - 'Be sure to mention {keywords}.'
    - 'Work {keywords} into what you write.'
    - 'Your reply has to use {keywords}.'
    - '[Include|Use|Mention|Feature] [the word or words|the keywords|the terms|the following|these words:] {keywords} [in your $reply|somewhere|at some point|as you write].'
    - '$Reply $must [contain|include|mention|use] [the words |the keywords |]{keywords}.'
    - '$Ensure [{keywords} can be found in it|you say {keywords}|you bring in {keywords}|your $reply has {keywords} in it].'
    - '[Include|Mention|Use|Remember to include|Don''t forget to mention] [keywords |the words |]{keywords}.'
  frequency:
    - 'Use the word "{keyword}" {relation} {frequency} times.'
    - 'I want to see "{keyword}" {relation} {frequency} times.'
    - 'The term "{keyword}" has to occur {relation} {frequency} times.'
    - '[The word|The term|The keyword] "{keyword}" $must [appear|occur|show up|be used|come up] {relation} {frequency} times[| overall| in it].'
    - '[Mention|Say|Include|Write] [the word |]["{keyword}"|{keyword}] {relation} {frequency} times[| in your $reply| in all].'
    - '$Ensure ["{keyword}"|the word {keyword}] [appears|is used|occurs] {relation} {frequency} times.'
  forbidden_words:
    - 'Avoid saying {forbidden_words}.'
    - 'Reply without ever writing {forbidden_words}.'
    - 'You may not use {forbidden_words} anywhere.'
    - '$Never [use|include|say|mention|write] [the words |the keywords |the terms |]{forbidden_words}[| anywhere| at any point| at all].'
    - '$Reply $mustnt [contain|include|mention|have] [the words |these: |]{forbidden_words}.'
    - '[Leave out|Exclude|Stay away from|Steer clear of|Avoid] [the words |the keywords |]{forbidden_words}.'
    - '[Banned|Forbidden|Off-limits] words: {forbidden_words}.'
  letter_frequency:
    - 'Use the letter "{letter}" {let_relation} {let_frequency} times.'
    - 'Across your reply, the letter {letter} has to occur {let_relation} {let_frequency} times.'
    - '[The letter|The character] ["{letter}"|{letter}] $must [occur|show up|be used] {let_relation} {let_frequency} times.'
    - '$Ensure your $reply has the letter ["{letter}"|{letter}] {let_relation} {let_frequency} times.'
  response_language:
    - 'Reply in {language} only.'
    - 'Write all of it in {language}.'
    - 'I only read {language}, so use nothing else.'
    - '$Whole $must be [written |]in {language}[|, and in nothing else].'
    - '[Use only|Stick to|Answer in|Respond in] {language}[| throughout| from start to finish].'
  number_sentences:
    - 'Write {relation} {num_sentences} sentences.'
    - 'Your reply has to be {relation} {num_sentences} sentences long.'
    - 'Say it in {relation} {num_sentences} sentences.'
    - '$Reply $must [contain|have|be|consist of|run to] {relation} {num_sentences} sentences.'
    - '[Use|Answer in|Respond with|Give me|Make it|Keep it to] {relation} {num_sentences} sentences.'
    - '$Ensure [there are|it has|you write] {relation} {num_sentences} sentences[| in all| in total].'
  number_paragraphs:
    - 'Write exactly {num_paragraphs} paragraphs, with *** between them.'
    - 'Split your reply into {num_paragraphs} paragraphs, and put the divider *** between one and the next.'
    - 'I want {num_paragraphs} paragraphs, set apart by a line of three asterisks (***).'
    - '[Write|Use|Give me|I need|Make it] [exactly |]{num_paragraphs} [paragraphs|parts][, separated by|, divided by|, and separate them with|. Between them put] [the divider |a markdown divider, |three asterisks: |]***.'
    - '$Reply $must [have|contain|consist of|come in] [exactly |]{num_paragraphs} paragraphs[, separated by|. Divide them with|, each set off by|. Separate them by] [the markdown rule |the separator |3 asterisks: |]***.'
    - '[Put|Place|Use] *** between paragraphs, and write [exactly |]{num_paragraphs} of them.'
  number_words:
    - 'Use {relation} {num_words} words.'
    - 'Your reply has to be {relation} {num_words} words long.'
    - 'Say it in {relation} {num_words} words.'
    - '$Reply $must [contain|have|be|run to] {relation} {num_words} words.'
    - '[Answer in|Respond with|Give me|Make it|Write|Keep it to] {relation} {num_words} words.'
    - '$Ensure [there are|it has|you write] {relation} {num_words} words[| in all| in total].'
  nth_paragraph_first_word:
    - 'Write {num_paragraphs} paragraphs with a blank line between them, and open paragraph {nth_paragraph} with the word "{first_word}".'
    - 'I want exactly {num_paragraphs} paragraphs, set apart by blank lines. The first word of paragraph {nth_paragraph} has to be "{first_word}".'
    - '$Reply $must have {num_paragraphs} paragraphs, [separated|divided] by empty lines, and paragraph {nth_paragraph} $must [start|begin|open] with "{first_word}".'
  number_placeholders:
    - 'Leave {num_placeholders} or more placeholders in square brackets, like [date].'
    - 'Put in no fewer than {num_placeholders} blanks for me to fill, each in square brackets, as in [city].'
    - '[Include|Add|Use|Leave|Put in] [at least {num_placeholders}|{num_placeholders} or more|a minimum of {num_placeholders}] placeholders[ in square brackets| marked by square brackets|, written in brackets|][, such as|, like|, for example|, e.g.] [[name|address|date|company]].'
    - '$Reply $must [have|include|contain] [no fewer than {num_placeholders}|{num_placeholders} or more] [placeholders|template fields|bracketed placeholders] [such as|like] [[name|address|city|email]].'
    - 'Make it a template, with [at least {num_placeholders}|{num_placeholders} or more] [placeholders|fields to fill in] in square brackets.'
  postscript:
    - 'Close with a postscript that begins "{postscript_marker}".'
    - 'After your reply, add a note that opens with "{postscript_marker}".'
    - 'Finish on a line that starts with "{postscript_marker}".'
    - '[Add|Include|Append] a postscript [headed|marked|introduced by] {postscript_marker}[ at the bottom| below it].'
    - '$Reply $must [finish|close|end] with a [postscript|note] that begins with "{postscript_marker}".'
  number_bullet_lists:
    - 'Give exactly {num_bullets} bullet points, each on a line that starts with "* ".'
    - 'Lay it out as a markdown list of {num_bullets} bullets, no more and no fewer.'
    - 'I want precisely {num_bullets} bullet points, marked with "-" or "*".'
    - '$Reply $must [have|be|consist of] [exactly|just] {num_bullets} [bullets|bullet points], [in markdown|each marked with "*"].'
    - '[List|Give me|Write] [exactly|precisely] {num_bullets} [points|items] as markdown bullets.'
  constrained_response:
    - 'Can you help with this? Reply "My answer is yes.", or else "My answer is no.", or else "My answer is maybe."'
    - 'Tell me whether that is easy to deal with. Say "My answer is maybe." if unsure, and otherwise "My answer is no." or, if it is, "My answer is yes."'
  number_highlighted_sections:
    - 'Highlight {num_highlights} or more phrases by putting asterisks around them, *like this*.'
    - 'Stress no fewer than {num_highlights} parts with markdown emphasis, as in *key point*.'
    - '[Highlight|Emphasize|Italicize|Mark|Stress] [at least {num_highlights}|{num_highlights} or more|a minimum of {num_highlights}] [words|phrases|parts|sections|key terms|passages] [using markdown|with asterisks|in markdown style|with *][|, like *this*|, e.g. *important part*|, for example *highlighted text*|, such as *these words*].'
    - '$Reply $must [have|include|contain] [at least {num_highlights}|{num_highlights} or more] [highlighted|italic|emphasized|bold or italic] [words|phrases|sections|parts][| in markdown|, like *this one*|, written as *some text*].'
    - 'Use [markdown|asterisks|* marks|italics] to [highlight|emphasize|pick out] [at least {num_highlights}|{num_highlights} or more] [words|phrases|ideas][|, as in *an example*].'
  multiple_sections:
    - 'Divide your reply into {num_sections} sections, headed "{section_spliter} 1", "{section_spliter} 2" and so on.'
    - 'Write {num_sections} sections. Open each with the word "{section_spliter}" and its number.'
    - '$Reply $must [have|contain|come in] {num_sections} [sections|parts][. Label each|, each starting with|. Head each with|, marked] ["{section_spliter} X"|{section_spliter} X|{section_spliter} 1, {section_spliter} 2 and so on].'
    - '[Organize|Split|Arrange|Break] [it|your $reply] into {num_sections} [sections|parts], and [mark|begin|label] each with ["{section_spliter} X"|{section_spliter} X][|, where X is its number].'
  json_format:
    - 'Reply with valid JSON and nothing else.'
    - 'Your whole reply has to parse as JSON.'
    - 'Output only JSON.'
    - '$Whole $must be [in JSON|valid JSON|a JSON object|formatted as JSON|one JSON block][|, with no other text].'
    - '[Format|Give|Return|Wrap|Put] [it|your $reply|everything|the result] [as JSON|in JSON|in JSON format|as a JSON object].'
    - '[Use JSON|Use the JSON format|Answer in JSON|JSON only, please|I need this as JSON][|, since a program will read it|. Markdown ticks are fine].'
  title:
    - 'Give it a title between double angle brackets, like <<A Fresh Start>>.'
    - 'Add a title of the form <<your title>>.'
    - 'Your reply needs a title, enclosed in << and >>.'
    - '[Include|Add|Start with|Give it|Provide] a [title|heading|headline] [in|inside|wrapped in|enclosed in|between] double angle brackets[|, like <<my title>>|, e.g. <<On Rain>>|, i.e. <<heading>>].'
    - '$Reply $must [have|include|carry] a title[, written like| in this form:| in double angle brackets, as in] <<[title|name of the piece|A Good Day]>>.'
  two_responses:
    - 'Offer two different replies, with ****** between them.'
    - 'Reply twice, in different ways, and put six asterisks (******) between the two.'
    - '[Write|Give me|Provide] two [versions|alternatives|distinct answers], [divided|separated] by [six asterisks: |]******.'
  repeat_prompt:
    - 'Begin by copying the request above exactly, leaving out these directions, and then reply to it.'
    - 'Before anything else, repeat my message above unchanged, without these directions. Then respond.'
    - '[First|To begin|Before you answer|Before responding], [repeat|copy|restate|write out|echo] [the request|my request|the prompt|the question|the text|what I asked] [above |][exactly|word for word|verbatim|as written|with no changes][, and then answer it|. Then give your $reply|. After that, respond|, then reply].[| Say nothing before it.| Leave this instruction out.| Do not repeat this line.]'
    - '[Repeat|Copy|Restate|Reproduce] [the request|my message|the prompt|the task|the sentence] above [first|at the very start|at the top of your $reply][|, exactly as written|, without changing a word], [and only then answer|before you respond|then do what it asks].[| Do not put anything before it.]'
    - '$Reply $must [start|begin|open] by [repeating|copying|restating] [the request|my words|the original prompt] [above |][exactly|word for word|unchanged].[ Then answer.| Your answer comes after that.|]'
  end_checker:
    - 'End on the exact words "{end_phrase}", with nothing after them.'
    - 'The last thing you write has to be "{end_phrase}"'
    - 'Sign off with "{end_phrase}" and stop there.'
    - '[Finish|End|Close|Conclude] [it|your $reply] [with the phrase|with the words|by saying] "{end_phrase}"[| Add nothing after that.]'
    - 'The [final|last|closing] words of your $reply [must|should] be "{end_phrase}"'
  quotation:
    - 'Enclose the whole reply in double quotes.'
    - 'Your reply has to start and end with a double quotation mark (").'
    - 'Put everything you write inside one pair of double quotation marks.'
    - '[Wrap|Put|Enclose|Surround|Place] [it all|everything|your $reply|the whole thing|all of your $reply|the entire text] [in|inside|within] [double quotes|double quotation marks|quotation marks|a pair of double quotes].'
    - '$Whole $must be [wrapped in|inside|enclosed in|surrounded by|between] [double quotes|quotation marks|double quote marks].'
    - '$Ensure [you put|there are|you add] [double quotes|double quotation marks|quotation marks] around [your $reply|all of it|the whole text].'
    - '[Begin and end|Open and close|Start and finish] [it|your $reply] with [a double quote|double quotation marks].'
  capital_word_frequency:
    - 'Write {capital_relation} {capital_frequency} words entirely in capitals.'
    - 'Your reply has to have {capital_relation} {capital_frequency} all-caps words.'
    - '[Use|Include|Have] {capital_relation} {capital_frequency} words [in capital letters|in ALL CAPS|that are fully capitalized|in uppercase][|, for emphasis].'
    - '[All-caps words|Words written in capitals|Fully uppercase words] $must [appear|occur|be used] {capital_relation} {capital_frequency} times.'
  english_capital:
    - 'Reply in English, using capital letters only.'
    - 'WRITE IT ALL IN UPPERCASE ENGLISH.'
    - 'Use English, in all caps, with not one lowercase letter.'
    - '[Write|Answer|Respond|Reply|Say it] [in English |]in [all caps|ALL CAPS|capital letters|all capital letters|uppercase|upper case letters|CAPITAL LETTERS][| only| throughout].[| No lowercase.| Lowercase letters are not allowed.]'
    - '$Whole $must be [in English, |written |][in capitals|in all caps|in uppercase|capitalized, every letter of it|in capital letters only|entirely capital letters].[| Use no lowercase letters.]'
    - '[Use only|Only use|Use nothing but|Stick to] [capital letters|uppercase letters|CAPITAL LETTERS|capitals][| in your $reply|, in English].'
    - '$Ensure [every letter is|all letters are|each word is] [capitalized|uppercase|in capitals][|, and write in English].'
    - '[Capitalize every letter|Capitalize all of it|No lowercase letters at all|$Never use lowercase letters][.|, and use English.]'
  english_lowercase:
    - 'Reply in English, using lowercase letters only.'
    - 'write it all in lowercase english.'
    - 'Use English, with not one capital letter.'
    - '[Write|Answer|Respond|Reply|Say it] [in English |]in [lowercase|all lowercase|lowercase letters|all lowercase letters|lower case|small letters][| only| throughout].[| No capitals.| Capital letters are not allowed.| Don''t capitalize anything.]'
    - '$Whole $must be [in English, |written |][in lowercase|in lower case|lowercased|in lowercase letters only|all lowercase].[| Use no capital letters.| No uppercase, please.]'
    - '[Use only|Only use|Use nothing but|Stick to] [lowercase letters|lowercase|lower case letters|small letters][| in your $reply|, in English].'
    - '$Ensure [every letter is|all letters are|each word is] [lowercase|in lower case|lowercased][|, and write in English].'
    - '[No capital letters at all|No capitalization|$Never use capital letters|$Never use any uppercase letters|$Never capitalize anything][.|, and use English.]'
  no_comma:
    - 'Write without commas.'
    - 'Not a single comma may appear in your reply.'
    - 'Leave out every comma.'
    - '$Never [use|include|write|put in] [commas|any commas|a comma|a single comma][| anywhere| at all| in it| in the $reply].'
    - '$Reply $mustnt [contain|have|include|use] [commas|any commas|a comma].'
    - '[Avoid|Refrain from using|Go without|Skip all|Avoid using any|Use no] commas[| here| throughout| in this $reply].'
    - '[No commas|Commas are not allowed|Commas are forbidden|There must be no commas|Zero commas][|, please| anywhere| in the $reply].'
    - '$Ensure [there are no commas|you use no commas|it has no commas|it is free of commas].'
