"""The titles of an article's closing sections, which hold links and sources, and no prose."""

_BY_LANGUAGE = {
    "en": "see also,references,external links,further reading,notes,footnotes,citations,sources,"
    "bibliography,notes and references",
    "de": "weblinks,einzelnachweise,siehe auch,literatur,anmerkungen,quellen,belege,fußnoten",
    "fr": "liens externes,lien externe,voir aussi,"
    "notes et références,références,articles connexes,bibliographie,annexes",
    "es": "enlaces externos,referencias,véase también,bibliografía,notas",
    "it": "voci correlate,collegamenti esterni,altri progetti,bibliografia,note",
    "pt": "ver também,referências,ligações externas,links externos",
    "ca": "vegeu també,referències,enllaços externs",
    "ro": "vezi și,referințe,legături externe,bibliografie",
    "nl": "zie ook,externe links,externe link,referenties,bronnen,literatuur,noten",
    "sv, da, no": "se även,referenser,källor,externa länkar,noter,se også,referencer,referanser,kilder,"
    "eksterne henvisninger,eksterne lenker",
    "fi": "katso myös,lähteet,viitteet,aiheesta muualla",
    "hu": "jegyzetek,források,további információk,kapcsolódó szócikkek",
    "pl": "zobacz też,przypisy,linki zewnętrzne,uwagi",
    "cs": "odkazy,reference,externí odkazy,související články,literatura,poznámky",
    "ru": "примечания,ссылки,см. также,литература,источники",
    "uk": "примітки,посилання,див. також,література,джерела",
    "bg, sr": "източници,външни препратки,вижте също,бележки,референце,спољашње везе,види још",
    "el": "δείτε επίσης,παραπομπές,εξωτερικοί σύνδεσμοι,βιβλιογραφία",
    "tr": "ayrıca bakınız,kaynakça,dış bağlantılar,notlar",
    "ar": "انظر أيضًا,انظر أيضا,مراجع,المراجع,وصلات خارجية,روابط خارجية,مصادر",
    "fa": "جستارهای وابسته,منابع,پیوند به بیرون,پانویس",
    "he": "ראו גם,קישורים חיצוניים,הערות שוליים,לקריאה נוספת",
    "hi": "इन्हें भी देखें,सन्दर्भ,संदर्भ,बाहरी कड़ियाँ",
    "id": "lihat pula,referensi,pranala luar,catatan kaki",
    "vi": "xem thêm,tham khảo,liên kết ngoài,chú thích",
    "th": "ดูเพิ่ม,อ้างอิง,แหล่งข้อมูลอื่น",
    "zh": "参见,參見,参看,參看,参考文献,參考文獻,参考资料,參考資料,外部链接,外部連結,外部連接,"
    "注释,註釋,相关条目,相關條目,延伸阅读,延伸閱讀",
    "ja": "脚注,注釈,出典,関連項目,外部リンク",
    "ko": "같이 보기,각주,외부 링크,참고 문헌,참고 자료",
}
END_MATTER = frozenset(title for titles in _BY_LANGUAGE.values() for title in titles.split(","))
